"""Beam search, of which greedy search is the case of one beam. No MindSpore.

Every decision about a sentence looks at that sentence alone, so its neighbours cannot change it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from transformer.decoding.engine import Candidates, Engine, Ids
from transformer.decoding.rules import Rules, SearchOptions


class Hypothesis(NamedTuple):
    ids: list[int]  # with the end token, unless the length limit cut it
    log_prob: float
    score: float  # after the length penalty


class _Extensions(NamedTuple):
    """Each sentence's best ways to go on, best first; each field is [sentences, choices]."""

    log_probs: np.ndarray
    tokens: np.ndarray
    parents: np.ndarray

    def pick(self, columns: np.ndarray) -> _Extensions:
        return _Extensions(*(np.take_along_axis(field, columns, 1) for field in self))


def search(
    engine: Engine, sources: Sequence[Ids], options: SearchOptions
) -> list[list[Hypothesis]]:
    """Up to `beam` hypotheses for each source, best first. Sources are batched by length."""
    results: list[list[Hypothesis]] = [[] for _ in sources]
    order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
    size = options.batch_size
    batches = [
        [sources[at] for at in order[start : start + size]] for start in range(0, len(order), size)
    ]
    for index, found in zip(order, itertools.chain(*_search_batches(engine, batches, options))):
        results[index] = found
    return results


def _search_batches(
    engine: Engine, batches: list[list[Ids]], options: SearchOptions
) -> list[list[list[Hypothesis]]]:
    if (at_once := min(engine.batches_at_once, len(batches))) <= 1:
        return [_search_batch(engine, batch, options) for batch in batches]
    with ThreadPoolExecutor(at_once, "search") as threads:
        return list(threads.map(lambda batch: _search_batch(engine, batch, options), batches))


def _search_batch(
    engine: Engine, sources: Sequence[Ids], options: SearchOptions
) -> list[list[Hypothesis]]:
    beam = options.beam
    state = engine.start(sources, beam, options.batch_size)
    finished: list[list[Hypothesis]] = [[] for _ in sources]
    sentences = np.arange(len(sources))  # those that are still searched
    log_probs = np.full((len(sources), beam), -np.inf)
    log_probs[:, 0] = 0.0  # the beams start out identical, so only one of them counts
    live = _Extensions(
        log_probs,
        np.full(log_probs.shape, options.bos_id),
        np.arange(log_probs.size).reshape(log_probs.shape),
    )
    prefixes = np.zeros((log_probs.size, 0), np.int64)  # [sentences * beam, length]
    rules = Rules(options, sources)
    for length in range(1, options.max_length + 1):
        banned = rules.banned(sentences, prefixes)
        # Enough that `beam` are left after the end token and the banned ones are set aside.
        candidates = engine.step(state, live.tokens, live.parents, beam + 1 + banned.shape[2])
        if np.isnan(candidates.log_probs).any():
            raise FloatingPointError("the model's output is not a number")
        is_last = rules.limits[sentences] == length
        best = _best_extensions(live.log_probs, rules.apply(candidates, banned, length, is_last))
        is_eos = best.tokens == options.eos_id
        ends = (is_eos | is_last[:, None]) & np.isfinite(best.log_probs)
        for row, column in zip(*np.nonzero(ends[:, :beam])):
            ids = [*prefixes[best.parents[row, column]].tolist(), int(best.tokens[row, column])]
            log_prob = float(best.log_probs[row, column])
            hypothesis = Hypothesis(ids, log_prob, options.normalised(log_prob, length))
            _keep_best(finished[sentences[row]], hypothesis, beam)

        live = best.pick(np.argsort(is_eos, axis=1, kind="stable")[:, :beam])
        goes_on = [
            not last and _may_improve(finished[sentence], log_prob, length, options)
            for sentence, log_prob, last in zip(sentences, live.log_probs[:, 0], is_last)
        ]
        if not any(goes_on):
            break
        sentences, live = sentences[goes_on], _Extensions(*(field[goes_on] for field in live))
        prefixes = np.column_stack([prefixes[live.parents.ravel()], live.tokens.ravel()])
    return finished


def _best_extensions(log_probs: np.ndarray, candidates: Candidates) -> _Extensions:
    sentences, beam, choices = candidates.tokens.shape
    totals = log_probs[:, :, None] + candidates.log_probs
    parents = np.repeat(np.arange(sentences * beam), choices)
    every = _Extensions(
        *(one.reshape(sentences, -1) for one in (totals, candidates.tokens, parents))
    )
    # At most `beam` of these are end tokens. Ties go to the lower id, whatever the engine's order.
    return every.pick(np.lexsort((every.tokens, -every.log_probs), axis=1)[:, : 2 * beam])


def _keep_best(kept: list[Hypothesis], new: Hypothesis, count: int) -> None:
    kept[:] = sorted([*kept, new], key=lambda hypothesis: -hypothesis.score)[:count]


def _may_improve(
    kept: list[Hypothesis], best_live_log_prob: float, length: int, options: SearchOptions
) -> bool:
    if len(kept) < options.beam:
        return bool(best_live_log_prob > -np.inf)
    is_better = options.normalised(best_live_log_prob, length) > kept[-1].score
    return is_better and not options.early_stopping
