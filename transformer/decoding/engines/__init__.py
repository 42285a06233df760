"""The engines, each of which runs a model one decoding step at a time."""
