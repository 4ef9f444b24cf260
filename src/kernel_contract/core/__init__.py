"""Records and small functions that every other part shares."""
