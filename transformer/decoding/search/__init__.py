"""Beam search, sampling, logits processors and minimum Bayes risk decoding."""
