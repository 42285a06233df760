"""The sides of `speed.py`. Each runs in a process of its own, a peer in the peers' environment."""
