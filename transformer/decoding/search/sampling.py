"""One step of sampling with temperature, top-k and top-p. This module does not import MindSpore.

A random number in [0, 1) picks a token through the cumulative probabilities. With `top_k` or
`top_p`, the tokens are taken from most to least likely. Otherwise they are taken by their ids.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from transformer.decoding.options import SearchOptions
from transformer.decoding.search.hypotheses import HypothesisTable, SentenceSearch
from transformer.decoding.search.logits_processors import Candidates

_BUCKETS = 1024
_BUCKET_RANGE = 48.0  # Tokens whose log-probability is this far below the best share one bucket.
_CHUNK = 128


def advance_samples(
    table: HypothesisTable,
    sentences: Sequence[SentenceSearch],
    candidates: Candidates,
    indices: np.ndarray,
) -> None:
    """Extend each live sample of the sentences by one token.

    `indices` gives the index in `candidates` for each live row of the table.
    """
    rows = np.concatenate([sentence.rows for sentence in sentences])
    # Each sentence has a separate generator, so that its samples do not depend on the batch.
    uniforms = np.concatenate(
        [sentence.generator.rand(len(sentence.rows)) for sentence in sentences]
    )
    is_live = table.log_probs[rows] > -np.inf
    rows, uniforms = rows[is_live], uniforms[is_live]
    options = [table.sentences[row].options for row in rows.tolist()]
    indices = indices[rows]
    tokens, log_probs = _draw_from_candidates(
        candidates.tokens[indices], candidates.log_probs[indices], uniforms, options
    )
    for sample, index in enumerate(indices.tolist()):
        if (distribution := candidates.distributions.get(index)) is not None:
            token = _draw_from_distribution(distribution, uniforms[sample], options[sample])
            tokens[sample], log_probs[sample] = token, distribution[token]
    # A sample is dropped if all its tokens are banned, because it then has minus infinity.
    totals = table.log_probs[rows] + log_probs
    table.extend(rows, rows, tokens, totals)
    for sentence in sentences:
        sentence.length += 1
        sentence.is_complete = True
    for row, token, total in zip(rows.tolist(), tokens.tolist(), totals.tolist()):
        sentence = table.sentences[row]
        if total == -np.inf:
            continue
        if token in sentence.options.eos_ids or sentence.length == sentence.max_length:
            sentence.add_finished(table.output(row), total)
            table.log_probs[row] = -np.inf
        else:
            sentence.is_complete = False


def _draw_from_candidates(
    tokens: np.ndarray, log_probs: np.ndarray, uniforms: np.ndarray, options: list[SearchOptions]
) -> tuple[np.ndarray, np.ndarray]:
    """Return a token and its log-probability for each row of a few candidates, [samples, K]."""
    samples = np.arange(len(tokens))
    order = np.lexsort((tokens, -log_probs), axis=1)
    log_probs = log_probs[samples[:, None], order]
    temperatures, top_ks, top_ps = np.array(
        [(option.temperature, option.top_k or 1, option.top_p) for option in options], float
    ).T[:, :, None]
    largest = np.maximum(log_probs[:, :1], np.finfo(np.float32).min)
    weights = np.exp((log_probs - largest) / temperatures) * (np.arange(order.shape[1]) < top_ks)
    cumulative = weights.cumsum(axis=1)
    last_in_top_p = (cumulative < top_ps * cumulative[:, -1:]).sum(axis=1)
    thresholds = uniforms * cumulative[samples, last_in_top_p]
    ranks = np.minimum((cumulative <= thresholds[:, None]).sum(axis=1), last_in_top_p)
    return tokens[samples, order[samples, ranks]], log_probs[samples, ranks]


def _draw_from_distribution(log_probs: np.ndarray, uniform: float, options: SearchOptions) -> int:
    """Return a token for the log-probabilities of the whole vocabulary."""
    largest = log_probs.max()
    if largest == -np.inf:
        return 0
    gaps = largest - log_probs
    weights = np.exp(gaps * np.float32(-1 / options.temperature))
    if not options.top_k and options.top_p == 1:
        # Sums of chunks are much faster than a running sum of all weights.
        chunk_sums = np.add.reduceat(weights, np.arange(0, len(weights), _CHUNK))
        cumulative = chunk_sums.cumsum(dtype=float)
        threshold = uniform * cumulative[-1]
        chunk = _first_above(cumulative, threshold)
        inside = weights[chunk * _CHUNK : (chunk + 1) * _CHUNK].cumsum(dtype=float)
        before = cumulative[chunk - 1] if chunk else 0.0
        return chunk * _CHUNK + _first_above(inside, threshold - before)
    ranking = _BucketRanking(gaps, weights)
    total = ranking.weight_of_best(options.top_k or len(weights))
    if options.top_p < 1:
        _, total = ranking.first_above(np.nextafter(options.top_p * total, 0))
    return ranking.first_above(uniform * total)[0]


def _first_above(cumulative: np.ndarray, threshold: float) -> int:
    """Return the index of the first running sum above `threshold`.

    If rounding has put `threshold` beyond the total, return the last index that adds to the sum.
    """
    index = int(cumulative.searchsorted(threshold, "right"))
    return index if index < len(cumulative) else int(cumulative.searchsorted(cumulative[-1]))


class _BucketRanking:
    """The running sum of the tokens' weights from most to least likely, without a full sort.

    The tokens are put into buckets by `gaps`, their distance from the best log-probability. Only a
    bucket in which a looked-up value lies is sorted.
    """

    def __init__(self, gaps: np.ndarray, weights: np.ndarray) -> None:
        self._gaps = gaps
        self._weights = weights
        scaled = np.minimum(gaps, _BUCKET_RANGE) * np.float32(_BUCKETS / _BUCKET_RANGE)
        self._buckets = scaled.astype(np.intp)
        self._cumulative = np.bincount(self._buckets, weights).cumsum()

    def weight_of_best(self, count: int) -> float:
        """Return the total weight of the `count` most likely tokens."""
        if count >= len(self._weights):
            return float(self._cumulative[-1])
        return float(np.partition(self._weights, -count)[-count:].sum(dtype=float))

    def first_above(self, threshold: float) -> tuple[int, float]:
        """Return the first token at which the running sum is above `threshold`, and that sum."""
        bucket = _first_above(self._cumulative, threshold)
        (tokens,) = (self._buckets == bucket).nonzero()
        tokens = tokens[self._gaps[tokens].argsort(kind="stable")]  # In a tie, the lower id wins.
        before = self._cumulative[bucket - 1] if bucket else 0.0
        inside = self._weights[tokens].cumsum(dtype=float)
        index = _first_above(inside, threshold - before)
        return int(tokens[index]), float(before + inside[index])
