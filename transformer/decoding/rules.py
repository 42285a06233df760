"""The options of a search, and the tokens that they forbid or force. No MindSpore."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from transformer.decoding.engine import Candidates, Ids

_NO_TOKEN = -1


@dataclass(frozen=True)
class SearchOptions:
    beam: int
    max_length: int  # tokens, the end token included
    length_penalty: float
    batch_size: int
    bos_id: int
    eos_id: int
    banned_ids: tuple[int, ...] = ()
    length_measure: str = "gnmt"
    early_stopping: bool = False
    min_length: int = 0  # tokens before the end token
    no_repeat_ngram: int = 0
    forced_first_id: int | None = None
    forced_end: bool = False
    prompt_window: int | None = None  # with no encoder, the positions that prompt and output share

    def normalised(self, log_prob: float, length: int) -> float:
        measure = (5 + length) / 6 if self.length_measure == "gnmt" else length
        return float(log_prob / measure**self.length_penalty)


class Rules:
    """For one batch. `sentences` are the places in it of those that are still searched."""

    def __init__(self, options: SearchOptions, sources: Sequence[Ids]) -> None:
        self._options, window = options, options.prompt_window
        # What the decoder has read before its first output, which counts for repeats.
        self._leads = [np.array(source if window else [options.bos_id]) for source in sources]
        rooms = [window + 1 - len(lead) if window else options.max_length for lead in self._leads]
        self.limits = np.minimum(rooms, options.max_length)

    def banned(self, sentences: np.ndarray, prefixes: np.ndarray) -> np.ndarray:
        """[sentences, beam, any number]: the tokens that may not follow each prefix."""
        options = self._options
        is_too_short = prefixes.shape[1] < options.min_length
        always = [*options.banned_ids, *[options.eos_id] * is_too_short]
        repeats = [
            _repeats(np.concatenate([self._leads[sentence], prefix]), options.no_repeat_ngram)
            for sentence, prefix in zip(sentences.repeat(options.beam), prefixes)
            if options.no_repeat_ngram
        ]
        width = len(always) + max(map(len, repeats), default=0)
        banned = np.full((len(prefixes), width), _NO_TOKEN)
        banned[:, : len(always)] = always
        for row, own in zip(banned, repeats):
            row[len(always) :][: len(own)] = own
        return banned.reshape(len(sentences), options.beam, width)

    def apply(
        self, candidates: Candidates, banned: np.ndarray, length: int, is_last: np.ndarray
    ) -> Candidates:
        """A forced token counts as certain, as it does in transformers."""
        options, (tokens, log_probs) = self._options, candidates
        is_banned = (tokens[..., None] == banned[:, :, None]).any(axis=3)
        log_probs = np.where(is_banned, -np.inf, log_probs)
        first = options.forced_first_id if length == 1 else None
        forced = np.where(
            is_last & options.forced_end, options.eos_id, _NO_TOKEN if first is None else first
        )[:, None, None]
        only_one = np.where(np.arange(tokens.shape[2]) == 0, 0.0, -np.inf)
        return Candidates(
            np.where((forced != _NO_TOKEN) & (only_one == 0), forced, tokens),
            np.where(forced != _NO_TOKEN, only_one, log_probs),
        )


def _repeats(history: np.ndarray, size: int) -> np.ndarray:
    """The tokens that would end an n-gram which `history` already holds."""
    if len(history) < size:
        return history[:0]
    grams = sliding_window_view(history, size)
    return np.unique(grams[(grams[:, :-1] == history[len(history) - size + 1 :]).all(axis=1), -1])
