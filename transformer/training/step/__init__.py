"""This package holds one training step: the loss, the loss scale, clipping and the update."""
