"""Models that play the environment, and the loop that drives them."""
