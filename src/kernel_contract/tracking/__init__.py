"""Gate breakdowns for experiment trackers."""
