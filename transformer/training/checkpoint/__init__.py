"""Saving, resuming from and averaging checkpoints, and writing the best model."""
