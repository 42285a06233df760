"""Decoding: the searches, the KV cache, and the engines that run a model one step at a time."""
