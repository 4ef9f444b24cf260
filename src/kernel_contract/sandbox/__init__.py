"""Confined processes, and the channel and memory that they share with the judge."""
