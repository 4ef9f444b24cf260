"""Reward hooks and prompt datasets for trainers. `docs/training.md` has a recipe for each."""
