"""Beam search, of which greedy search is the case of one beam. No MindSpore."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from transformer.decoding.engines.base import Candidates, Engine, likeliest
from transformer.decoding.search.logits_processors import (
    Hypothesis,
    LogitsProcessors,
    SearchOptions,
    SearchRequest,
)

_MOST_SORTED = 200  # candidates of a hypothesis; of more, the best are picked out first


class _Extensions(NamedTuple):
    """Each sentence's best ways to go on, best first; each field is [sentences, choices]."""

    log_probs: np.ndarray
    tokens: np.ndarray
    parents: np.ndarray

    def pick(self, index: object) -> _Extensions:
        return _Extensions(*(field[index] for field in self))  # type: ignore[call-overload]

    def pick_columns(self, columns: np.ndarray) -> _Extensions:
        return self.pick((np.arange(len(columns))[:, None], columns))


class _Finished:
    """Each sentence's `beam` best hypotheses that have ended."""

    def __init__(self, count: int, options: SearchOptions) -> None:
        self.kept: list[list[Hypothesis]] = [[] for _ in range(count)]
        self.bars = np.full(count, -np.inf)  # the score that a live one must beat to be of use
        self._options = options

    def add(self, sentence: int, new: Hypothesis) -> None:
        kept = self.kept[sentence]
        kept[:] = sorted([*kept, new], key=lambda one: -one.score)[: self._options.beam]
        if len(kept) == self._options.beam:
            self.bars[sentence] = np.inf if self._options.early_stopping else kept[-1].score


def search_beams(
    engine: Engine, requests: Sequence[SearchRequest], options: SearchOptions
) -> list[list[Hypothesis]]:
    beam, rules, finished = (
        options.beam,
        LogitsProcessors(options, requests),
        _Finished(len(requests), options),
    )
    state = engine.start([one.source for one in requests], beam, options.batch_size)
    sentences = np.arange(len(requests))  # those that are still searched
    log_probs = np.full((len(requests), beam), -np.inf)
    log_probs[:, 0] = 0.0  # the beams start out identical, so only one of them counts
    parents = np.arange(log_probs.size).reshape(log_probs.shape)
    live = _Extensions(log_probs, np.full(log_probs.shape, options.bos_id), parents)
    outputs = np.zeros((log_probs.size, 0), np.int64)  # [sentences * beam, length]
    for length in range(1, options.max_length + 1):
        # Enough that `beam` are left after the end token is set aside.
        found = rules.step(engine, state, (live.tokens, live.parents), sentences, outputs, beam + 1)
        best = _best_extensions(live.log_probs, found)
        is_last, is_eos = rules.limits[sentences] == length, best.tokens == options.eos_id
        own_lengths = rules.own_lengths(sentences, length)
        ends = (is_eos | is_last[:, None]) & np.isfinite(best.log_probs)
        for row, column in np.argwhere(ends[:, :beam]).tolist():
            ids = [*outputs[best.parents[row, column]].tolist(), int(best.tokens[row, column])]
            log_prob = float(best.log_probs[row, column])
            score = options.normalised(log_prob, int(own_lengths[row]))
            finished.add(sentences[row], Hypothesis(ids, log_prob, score))

        live = best.pick_columns(np.argsort(is_eos, axis=1, kind="stable")[:, :beam])
        may_improve = (
            options.normalised(live.log_probs[:, 0], own_lengths) > finished.bars[sentences]
        )
        goes_on = may_improve & ~is_last
        if not goes_on.any():
            break
        sentences, live = sentences[goes_on], live.pick(goes_on)
        outputs = np.concatenate([outputs[live.parents.ravel()], live.tokens.reshape(-1, 1)], 1)
    return finished.kept


def _best_extensions(log_probs: np.ndarray, found: Candidates) -> _Extensions:
    sentences, beam, choices = found.tokens.shape
    if choices > max(_MOST_SORTED, beam + 1):
        found, choices = likeliest(found, beam + 1), beam + 1
    totals = log_probs[:, :, None] + found.log_probs
    parents = np.arange(sentences * beam).repeat(choices)
    every = _Extensions(*(one.reshape(sentences, -1) for one in (totals, found.tokens, parents)))
    # At most `beam` of these are end tokens. Ties go to the lower id, whatever the engine's order.
    return every.pick_columns(np.lexsort((every.tokens, -every.log_probs), axis=1)[:, : 2 * beam])
