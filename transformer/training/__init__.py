"""Training. Start reading at `train.py`, which is the entry point, and then at `loop.py`."""
