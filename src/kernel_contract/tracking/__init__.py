"""Figures and tables for experiment trackers. `docs/wandb.md` lists them."""
