"""Minimum Bayes risk: the translation that agrees most with the others. No MindSpore."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence


def mbr_scores(texts: Sequence[str]) -> list[float]:
    """Each text's mean chrF with all of them, itself included, as the reference."""
    from sacrebleu.metrics import CHRF

    counts, totals = Counter(texts), dict.fromkeys(texts, 0.0)
    for reference, count in counts.items():
        metric = CHRF(references=[[reference]])  # which finds its n-grams once
        for text in totals:
            totals[text] += count * metric.corpus_score([text], None).score
    return [totals[text] / len(texts) for text in texts]
