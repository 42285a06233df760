"""The worker processes of `speed.py`, one for each system that it compares.

The worker of a peer, such as PyTorch or CTranslate2, runs in the peers' virtual environment.
"""
