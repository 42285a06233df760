"""Inference with a model that several ranks on this machine split among themselves."""
