"""A run folder: what `score` and `run` write, and what reports, replays and leaderboards read."""
