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
    # This runs at every step, often on tiny arrays. `take` is faster there than indexing.
    options = sentences[0].options
    beam = options.beam
    rows = np.concatenate([sentence.rows for sentence in sentences])
    eos_count = len(options.eos_ids)
    tokens, log_probs = _select_candidates(candidates, indices.take(rows), beam + eos_count)
    choices = tokens.shape[1]
    totals = (table.log_probs.take(rows)[:, None] + log_probs).reshape(len(sentences), -1)
    # In a tie the lower id wins, so that the order of the model's candidates does not matter.
    order = np.lexsort((tokens.reshape(totals.shape), -totals))
    order += np.arange(0, totals.size, totals.shape[1])[:, None]
    best = order[:, :beam]  # indices into the flattened extensions, [sentences, beam]
    ends = options.is_eos(tokens.take(best))
    for index, sentence in enumerate(sentences):
        sentence.length += 1
        if sentence.length == sentence.max_length:
            ends[index] = True
    if np.count_nonzero(ends):
        for index, extension in zip(ends.nonzero()[0].tolist(), best[ends].tolist()):
            if (log_prob := totals.item(extension)) > -np.inf:
                ids = [*table.output(rows.item(extension // choices)), tokens.item(extension)]
                sentences[index].add_finished(ids, log_prob)
        # Each end token is in at most `beam` extensions, so `beam` of these can stay live.
        best = order[:, : (1 + eos_count) * beam]
        is_eos = options.is_eos(tokens.take(best))
        totals.put(best[is_eos], -np.inf)
        best = np.take_along_axis(best, is_eos.argsort(kind="stable")[:, :beam], 1)
    best = best.ravel()
    totals, parents = totals.take(best), rows.take(best // choices)
    table.extend(rows, parents, tokens.take(best), totals)
    for sentence, best_log_prob in zip(sentences, totals[::beam].tolist()):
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
    tokens, log_probs = candidates.tokens.take(indices, 0), candidates.log_probs.take(indices, 0)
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
