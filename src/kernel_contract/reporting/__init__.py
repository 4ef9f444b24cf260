"""Audits of one run, and leaderboards over several."""
