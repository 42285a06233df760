"""The Transformer, its weight table, LoRA, and the folder in which a model is saved."""
