"""Minimum Bayes risk (MBR) decoding prefers the translation that agrees most with the others.

This module does not import MindSpore.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

# These are the defaults of sacreBLEU's chrF, which also ignores white space.
_MAX_ORDER = 6
_RECALL_WEIGHT = 2**2


def mbr_scores(texts: Sequence[str]) -> list[float]:
    """Return the mean chrF of each text against all the texts, including itself."""
    characters = [[ord(character) for character in "".join(text.split())] for text in texts]
    lengths = np.array([len(codes) for codes in characters])
    codes = np.array([code for codes in characters for code in codes], np.int64)
    text_indices = np.arange(len(texts)).repeat(lengths)
    remaining = lengths.cumsum().repeat(lengths) - np.arange(len(codes))
    # These are [hypothesis, reference]. An order counts only if both texts are that long.
    precision_sums, order_counts = np.zeros((2, len(texts), len(texts)))
    ngram_ids = np.zeros_like(codes)  # Equal n-grams get equal ids, one n-gram for each position.
    for order in range(1, _MAX_ORDER + 1):
        keys = ngram_ids * 2**21 + np.roll(codes, 1 - order)
        ngram_ids = np.unique(keys, return_inverse=True)[1]
        is_whole = remaining >= order
        matches = _count_matches(text_indices[is_whole], ngram_ids[is_whole], len(texts))
        totals = matches.diagonal()
        precision_sums += matches / np.maximum(totals, 1)[:, None]
        order_counts += np.outer(totals > 0, totals > 0)
    precisions = precision_sums / np.maximum(order_counts, 1)
    recalls = precisions.T
    divisors = np.maximum(_RECALL_WEIGHT * precisions + recalls, np.finfo(float).tiny)
    scores = 100 * (1 + _RECALL_WEIGHT) * precisions * recalls / divisors
    return list(scores.mean(axis=1).tolist())


def _count_matches(text_indices: np.ndarray, ngram_ids: np.ndarray, text_count: int) -> np.ndarray:
    """Return the number of n-grams that each pair of texts has in common, [texts, texts]."""
    counts = np.zeros((text_count, ngram_ids.max(initial=0) + 1), np.int32)
    np.add.at(counts, (text_indices, ngram_ids), 1)
    return np.array([np.minimum(counts[:, row > 0], row[row > 0]).sum(axis=1) for row in counts])
