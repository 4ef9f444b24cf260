"""Audits of one run, and leaderboards and comparisons over several."""
