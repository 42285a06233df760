"""Deployable forms of a model."""
