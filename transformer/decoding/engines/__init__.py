"""The engines. An engine runs a model one decoding step at a time."""
