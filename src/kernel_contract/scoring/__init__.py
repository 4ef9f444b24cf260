"""Score samples that already exist."""
