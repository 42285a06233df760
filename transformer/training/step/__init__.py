"""One training step: the loss, the training cells, clipping and the update."""
