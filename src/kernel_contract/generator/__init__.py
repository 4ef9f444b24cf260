"""Compose new tasks from the steps that real models take, and keep the sound ones."""
