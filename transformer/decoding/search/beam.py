"""One step of beam search. Greedy search is beam search with one beam.

This module does not import MindSpore.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from transformer.decoding.search.hypotheses import HypothesisTable, SentenceSearch
from transformer.decoding.search.logits_processors import Candidates


def advance_beams(
    table: HypothesisTable,
    sentences: Sequence[SentenceSearch],
    candidates: Candidates,
    indices: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Extend the hypotheses of sentences that have the same beam size by one token.

    `indices` gives the index in `candidates` for each live row of the table. Return the rows of the
    sentences, and the row from which each of them now continues.
    """
    options = sentences[0].options
    beam = options.beam
    rows = np.concatenate([sentence.rows for sentence in sentences])
    tokens, log_probs = _select_candidates(candidates, indices[rows], beam + 1)
    choices = tokens.shape[1]
    totals = (table.log_probs[rows, None] + log_probs).reshape(len(sentences), -1)
    tokens = tokens.reshape(totals.shape)
    # At most `beam` of the best `2 * beam` extensions end, so `beam` others remain. In a tie the
    # lower id wins, so that the order of the model's candidates does not matter.
    best = np.lexsort((tokens, -totals), axis=1)[:, : 2 * beam]
    best += np.arange(0, totals.size, totals.shape[1])[:, None]
    totals, tokens, parents = totals.take(best), tokens.take(best), rows[best // choices]

    is_eos = tokens == options.eos_id
    first_rows = rows[::beam]
    reached_limit = table.lengths[first_rows] + 1 == table.max_lengths[first_rows]
    ends = (is_eos[:, :beam] | reached_limit[:, None]) & (totals[:, :beam] > -np.inf)
    for index, rank in zip(*(axis.tolist() for axis in ends.nonzero())):
        ids = [*table.output(parents[index, rank]), int(tokens[index, rank])]
        sentences[index].add_finished(ids, float(totals[index, rank]))

    totals[is_eos] = -np.inf
    live = is_eos.argsort(axis=1, kind="stable")[:, :beam]
    live += np.arange(0, totals.size, totals.shape[1])[:, None]
    totals, parents = totals.take(live), parents.take(live).ravel()
    table.extend(rows, parents, tokens.take(live).ravel(), totals.ravel())
    for sentence, best_log_prob in zip(sentences, totals[:, 0].tolist()):
        sentence.length += 1
        sentence.is_complete = not _may_improve(sentence, best_log_prob)
    return rows, parents


def _may_improve(sentence: SentenceSearch, best_log_prob: float) -> bool:
    """Return whether the search goes on, given the log-probability of its best live hypothesis."""
    if sentence.length == sentence.max_length or best_log_prob == -np.inf:
        return False
    if len(sentence.finished) < sentence.options.beam:
        return True
    if sentence.options.early_stopping:
        return False
    return sentence.score(best_log_prob, sentence.length) > sentence.finished[-1].score


def _select_candidates(
    candidates: Candidates, indices: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return tokens and log-probabilities that include the `count` best of each of `indices`."""
    tokens, log_probs = candidates.tokens[indices], candidates.log_probs[indices]
    if tokens.shape[1] > 4 * count:  # Another sentence needed many more. Sorting them is slow.
        best = np.argpartition(log_probs, -count, axis=1)[:, -count:]
        tokens, log_probs = (np.take_along_axis(values, best, 1) for values in (tokens, log_probs))
    if tokens.shape[1] < count:
        padding = ((0, 0), (0, count - tokens.shape[1]))
        tokens = np.pad(tokens, padding)
        log_probs = np.pad(log_probs, padding, constant_values=-np.inf)
    for row, index in enumerate(indices.tolist() if candidates.distributions else ()):
        if (distribution := candidates.distributions.get(index)) is not None:
            kept = min(count, len(distribution))
            best = np.argpartition(distribution, -kept)[-kept:]
            log_probs[row] = -np.inf
            tokens[row, :kept], log_probs[row, :kept] = best, distribution[best]
    return tokens, log_probs
