"""The options of a search, and the tokens that they forbid, penalise or force. No MindSpore."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from transformer.decoding.engines.base import Candidates, Engine, Ids

_NO_TOKEN = -1


@dataclass(frozen=True)
class SearchOptions:
    """`DecodingConfig` explains most of them."""

    beam: int
    max_length: int  # tokens, the end token included
    length_penalty: float
    batch_size: int
    bos_id: int
    eos_id: int
    banned_ids: tuple[int, ...] = ()
    length_measure: str = "gnmt"
    early_stopping: bool = False
    min_length: int = 0
    no_repeat_ngram: int = 0
    repetition_penalty: float = 1.0
    forced_first_id: int | None = None
    forced_end: bool = False
    prompt_window: int | None = None  # with no encoder, the positions that prompt and output share
    sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    mbr: bool = False

    def normalised(self, log_prob: Any, length: Any) -> Any:
        """Numbers or arrays."""
        measure = (5 + length) / 6 if self.length_measure == "gnmt" else length
        return log_prob / measure**self.length_penalty

    def output_limit(self, source: Ids) -> int:
        """The most tokens that the output for `source` may have, with its end token."""
        if not self.prompt_window:
            return self.max_length
        return min(self.max_length, self.prompt_window + 1 - len(source))

    def is_cut(self, source: Ids, output: Ids) -> bool:
        """Whether the limit on length ended `output`. A forced end token is not the model's."""
        is_full = len(output) >= self.output_limit(source)
        return is_full and (self.forced_end or output[-1] != self.eos_id)


class SearchRequest(NamedTuple):
    source: Ids
    prefix: Ids = ()  # with which the output must start; it includes any `forced_first_id`
    number: int = 0  # of its line, which seeds its samples
    cut_from: int = 0  # the source's tokens, if it had too many


class Hypothesis(NamedTuple):
    ids: list[int]  # with the end token, unless the length limit cut it
    log_prob: float
    score: float  # after the length penalty


class LogitsProcessors:
    """For one batch. `sentences` are the places in it of those that are still searched."""

    def __init__(self, options: SearchOptions, requests: Sequence[SearchRequest]) -> None:
        self._options, window = options, options.prompt_window
        # What the decoder has read before its first output, which counts for repeats.
        self._leads = [np.array(one.source if window else [options.bos_id]) for one in requests]
        self.limits = np.array([options.output_limit(request.source) for request in requests])
        self._given = np.array([len(one.prefix) for one in requests])
        self._forced = np.full((len(requests), max(self._given.max(), 1)), _NO_TOKEN)
        if options.forced_first_id is not None:
            self._forced[:, 0] = options.forced_first_id
        for forced, request in zip(self._forced, requests):
            forced[: len(request.prefix)] = request.prefix

    def own_lengths(self, sentences: Any, length: int) -> Any:
        """What the length penalty counts: the output without its given prefix."""
        return np.maximum(length - self._given[sentences], 1)

    def step(
        self,
        engine: Engine,
        state: Any,
        last: tuple[np.ndarray, np.ndarray],
        sentences: np.ndarray,
        outputs: np.ndarray,
        needed: int | None,
    ) -> Candidates:
        """The engine's step from the `last` tokens and their parents, under the rules.

        At least the `needed` best are among the candidates, and with None all. `outputs` are the
        hypotheses so far, [sentences * beam, length].
        """
        penalty, banned = self._options.repetition_penalty, self._banned(sentences, outputs)
        seen = self._listed(sentences, outputs, np.unique) if penalty != 1 else banned[..., :0]
        # A token that is set back may have been among the best. One that gains may be any.
        count = needed + banned.shape[2] + seen.shape[2] if needed and penalty >= 1 else None
        tokens, log_probs, logsumexp = engine.step(state, *last, count)
        if np.isnan(log_probs).any():
            raise FloatingPointError("the model's output is not a number")
        if penalty != 1:
            is_seen = _is_among(tokens, seen, is_all=count is None)
            log_probs = np.where(is_seen, self._penalised(log_probs, logsumexp), log_probs)
        if banned.size:
            log_probs = np.where(_is_among(tokens, banned, count is None), -np.inf, log_probs)
        return self._with_forced(Candidates(tokens, log_probs), sentences, outputs.shape[1] + 1)

    def _banned(self, sentences: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """[sentences or 1, beam or 1, any number]"""
        options = self._options
        is_too_short = outputs.shape[1] < options.min_length
        always = np.array([*options.banned_ids, *[options.eos_id] * is_too_short], np.int64)
        if not (size := options.no_repeat_ngram):
            return always[None, None]
        return self._listed(
            sentences, outputs, lambda read: np.append(always, _repeats(read, size))
        )

    def _listed(self, sentences: np.ndarray, outputs: np.ndarray, pick: Any) -> np.ndarray:
        """[sentences, beam, any number]: the tokens that `pick` takes from what each has read."""
        leads = (self._leads[at] for at in sentences.repeat(self._options.beam))
        lists = [pick(np.concatenate([lead, own])) for lead, own in zip(leads, outputs)]
        listed = np.full((len(lists), max(map(len, lists))), _NO_TOKEN)
        for row, own in zip(listed, lists):
            row[: len(own)] = own
        return listed.reshape(len(sentences), self._options.beam, listed.shape[1])

    def _penalised(self, log_probs: np.ndarray, logsumexp: np.ndarray | None) -> np.ndarray:
        options, penalty = self._options, self._options.repetition_penalty
        if options.beam > 1 and not options.sample:
            return log_probs * penalty
        assert logsumexp is not None
        logits = log_probs + logsumexp
        return np.asarray(np.where(logits < 0, logits * penalty, logits / penalty) - logsumexp)

    def _with_forced(self, found: Candidates, sentences: np.ndarray, length: int) -> Candidates:
        """A forced token counts as certain, as it does in transformers."""
        forced = np.full(len(sentences), _NO_TOKEN)
        if length <= self._forced.shape[1]:
            forced = self._forced[sentences, length - 1]
        if self._options.forced_end:
            forced = np.where(self.limits[sentences] == length, self._options.eos_id, forced)
        if not (is_forced := forced != _NO_TOKEN).any():
            return found
        tokens, log_probs = np.array(found.tokens), np.array(found.log_probs)
        tokens[is_forced, :, 0], log_probs[is_forced] = forced[is_forced, None], -np.inf
        log_probs[is_forced, :, 0] = 0.0
        return Candidates(tokens, log_probs)


def _is_among(tokens: np.ndarray, listed: np.ndarray, is_all: bool) -> np.ndarray:
    if not is_all:
        return np.asarray((tokens == np.moveaxis(listed, 2, 0)[..., None]).any(axis=0))
    pieces = tokens.shape[2]
    marked = np.zeros((*tokens.shape[:2], pieces + 1), bool)  # the last is for what is no token
    listed = np.broadcast_to(np.minimum(listed, pieces), (*tokens.shape[:2], listed.shape[2]))
    np.put_along_axis(marked, listed, True, 2)
    return marked[..., :-1]


def _repeats(history: np.ndarray, size: int) -> np.ndarray:
    """The tokens that would end an n-gram which `history` already holds."""
    if len(history) < size:
        return history[:0]
    grams = sliding_window_view(history, size)
    return np.unique(grams[(grams[:, :-1] == history[len(history) - size + 1 :]).all(axis=1), -1])
