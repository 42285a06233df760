"""Converts models between mindseq and other toolkits: Hugging Face and ModelZoo."""
