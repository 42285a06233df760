"""Minimum Bayes risk (MBR) decoding prefers the translation that agrees most with the others.

This module does not import MindSpore.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence


def mbr_scores(texts: Sequence[str]) -> list[float]:
    """Return the mean chrF of each text against all the texts, including itself."""
    from sacrebleu.metrics import CHRF

    totals = dict.fromkeys(texts, 0.0)
    for reference, count in Counter(texts).items():
        metric = CHRF(references=[[reference]])  # This extracts the reference's n-grams only once.
        for text in totals:
            totals[text] += count * metric.corpus_score([text], None).score
    return [totals[text] / len(texts) for text in texts]
