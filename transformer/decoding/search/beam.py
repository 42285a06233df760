"""Beam search. Greedy search is beam search with one beam.

This module does not import MindSpore.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from transformer.decoding.options import SearchOptions
from transformer.decoding.search.candidates import Candidates, StepDecoder, top_candidates
from transformer.decoding.search.logits_processors import LogitsProcessors
from transformer.decoding.search.requests import Hypothesis, SearchRequest

# If a hypothesis has more candidates than this, the best are selected before they are sorted.
_MAX_CANDIDATES_TO_SORT = 200


class _Extensions(NamedTuple):
    """Hypotheses that were extended by one token, best first. Each field is [sentences, count]."""

    log_probs: np.ndarray  # of the whole hypothesis, including the new token
    tokens: np.ndarray
    parents: np.ndarray

    def select(self, index: object) -> _Extensions:
        return _Extensions(*(field[index] for field in self))  # type: ignore[call-overload]

    def select_columns(self, columns: np.ndarray) -> _Extensions:
        return self.select((np.arange(len(columns))[:, None], columns))


class _FinishedHypotheses:
    """Keeps the `beam` best finished hypotheses of each sentence."""

    def __init__(self, sentence_count: int, options: SearchOptions) -> None:
        self.best: list[list[Hypothesis]] = [[] for _ in range(sentence_count)]
        # The search of a sentence continues only while a live hypothesis scores above this.
        self.scores_to_beat = np.full(sentence_count, -np.inf)
        self._options = options

    def add(self, sentence: int, hypothesis: Hypothesis) -> None:
        best = self.best[sentence]
        best.append(hypothesis)
        best.sort(key=lambda finished: -finished.score)
        del best[self._options.beam :]
        if len(best) == self._options.beam:
            stops_now = self._options.early_stopping
            self.scores_to_beat[sentence] = np.inf if stops_now else best[-1].score


def beam_search(
    decoder: StepDecoder, requests: Sequence[SearchRequest], options: SearchOptions
) -> list[list[Hypothesis]]:
    """Return up to `options.beam` hypotheses for each request of one batch, best first."""
    beam = options.beam
    processors = LogitsProcessors(options, requests)
    finished = _FinishedHypotheses(len(requests), options)
    state = decoder.start([request.source for request in requests], beam, options.batch_size)
    sentences = np.arange(len(requests))  # the batch indices of the unfinished sentences
    log_probs = np.full((len(requests), beam), -np.inf)
    log_probs[:, 0] = 0.0  # All beams are identical at the start, so only the first is used.
    parents = np.arange(log_probs.size).reshape(log_probs.shape)
    live = _Extensions(log_probs, np.full(log_probs.shape, options.bos_id), parents)
    outputs = np.zeros((log_probs.size, 0), np.int64)  # [sentences * beam, length]
    for length in range(1, options.max_length + 1):
        # One of the candidates may be the end token, and `beam` others must remain.
        candidates = processors.step(
            decoder, state, live.tokens, live.parents, sentences, outputs, beam + 1
        )
        best = _best_extensions(live.log_probs, candidates)
        reached_limit = processors.max_lengths[sentences] == length
        is_eos = best.tokens == options.eos_id
        generated_lengths = processors.generated_lengths(sentences, length)
        ends = (is_eos | reached_limit[:, None]) & np.isfinite(best.log_probs)
        for row, column in np.argwhere(ends[:, :beam]).tolist():
            ids = [*outputs[best.parents[row, column]].tolist(), int(best.tokens[row, column])]
            log_prob = float(best.log_probs[row, column])
            score = options.apply_length_penalty(log_prob, int(generated_lengths[row]))
            finished.add(sentences[row], Hypothesis(ids, log_prob, score))

        # The best extensions that are not the end token stay live.
        live = best.select_columns(np.argsort(is_eos, axis=1, kind="stable")[:, :beam])
        best_live_scores = options.apply_length_penalty(live.log_probs[:, 0], generated_lengths)
        continues = (best_live_scores > finished.scores_to_beat[sentences]) & ~reached_limit
        if not continues.any():
            break
        sentences = sentences[continues]
        live = live.select(continues)
        outputs = np.concatenate([outputs[live.parents.ravel()], live.tokens.reshape(-1, 1)], 1)
    return finished.best


def _best_extensions(log_probs: np.ndarray, candidates: Candidates) -> _Extensions:
    """Return each sentence's `2 * beam` best extensions. At most `beam` of them are end tokens."""
    sentences, beam, choices = candidates.tokens.shape
    if choices > max(_MAX_CANDIDATES_TO_SORT, beam + 1):
        choices = beam + 1
        candidates = top_candidates(candidates, choices)
    totals = log_probs[:, :, None] + candidates.log_probs
    parents = np.arange(sentences * beam).repeat(choices)
    extensions = _Extensions(
        *(field.reshape(sentences, -1) for field in (totals, candidates.tokens, parents))
    )
    # In a tie the lower id wins, so that the order of the decoder's candidates does not matter.
    order = np.lexsort((extensions.tokens, -extensions.log_probs), axis=1)
    return extensions.select_columns(order[:, : 2 * beam])
