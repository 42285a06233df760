"""Logits processors: ban, penalise or force tokens before the search chooses among them.

This module does not import MindSpore.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from transformer.decoding.options import SearchOptions
from transformer.decoding.search.candidates import Candidates, StepDecoder
from transformer.decoding.search.requests import SearchRequest

_NO_TOKEN = -1


class LogitsProcessors:
    """Applies the banned ids, minimum length, repetition options and forced tokens to one batch.

    In the methods, `sentences` holds the batch indices of the unfinished sentences. `outputs`
    holds the tokens of their hypotheses so far, with the shape [sentences * beam, length].
    """

    def __init__(self, options: SearchOptions, requests: Sequence[SearchRequest]) -> None:
        self._options = options
        # The decoder reads these tokens before its first output, and they count as repeats too.
        self._prompts = [
            np.array(request.source if options.prompt_window else [options.bos_id])
            for request in requests
        ]
        self.max_lengths = np.array([options.output_limit(request.source) for request in requests])
        self._prefix_lengths = np.array([len(request.prefix) for request in requests])
        self._forced_ids = np.full((len(requests), max(self._prefix_lengths.max(), 1)), _NO_TOKEN)
        if options.forced_first_id is not None:
            self._forced_ids[:, 0] = options.forced_first_id
        for row, request in zip(self._forced_ids, requests):
            row[: len(request.prefix)] = request.prefix

    def generated_lengths(self, sentences: Any, length: int) -> Any:
        """Return the output lengths without the target prefixes, for the length penalty."""
        return np.maximum(length - self._prefix_lengths[sentences], 1)

    def step(
        self,
        decoder: StepDecoder,
        state: Any,
        last_tokens: np.ndarray,
        parents: np.ndarray,
        sentences: np.ndarray,
        outputs: np.ndarray,
        needed_count: int | None,
    ) -> Candidates:
        """Run one step of `decoder`, and return its candidates with all processors applied.

        The result includes at least the `needed_count` best tokens, or all tokens if that is None.
        """
        penalty = self._options.repetition_penalty
        banned = self._banned_ids(sentences, outputs)
        if penalty != 1:
            seen = self._select_from_histories(sentences, outputs, np.unique)
        else:
            seen = banned[..., :0]
        # Each banned or penalised token may be among the decoder's best, so ask for that many
        # more. A penalty below 1 can lift any token to the top, so then all tokens are needed.
        top_k = None
        if needed_count and penalty >= 1:
            top_k = needed_count + banned.shape[2] + seen.shape[2]
        tokens, log_probs, logsumexp = decoder.step(state, last_tokens, parents, top_k)
        if np.isnan(log_probs).any():
            raise FloatingPointError("the model's output is not a number (NaN)")
        if penalty != 1:
            is_seen = _is_listed(tokens, seen, is_whole_vocabulary=top_k is None)
            log_probs = np.where(is_seen, self._penalise(log_probs, logsumexp), log_probs)
        if banned.size:
            is_banned = _is_listed(tokens, banned, is_whole_vocabulary=top_k is None)
            log_probs = np.where(is_banned, -np.inf, log_probs)
        return self._force_tokens(Candidates(tokens, log_probs), sentences, outputs.shape[1] + 1)

    def _banned_ids(self, sentences: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Return the ids that must not come next, as [sentences or 1, beam or 1, count]."""
        options = self._options
        early_end = [options.eos_id] if outputs.shape[1] < options.min_length else []
        banned_for_all = np.array([*options.banned_ids, *early_end], np.int64)
        ngram_size = options.no_repeat_ngram
        if not ngram_size:
            return banned_for_all[None, None]

        def banned_after(history: np.ndarray) -> np.ndarray:
            return np.append(banned_for_all, _tokens_that_repeat_an_ngram(history, ngram_size))

        return self._select_from_histories(sentences, outputs, banned_after)

    def _select_from_histories(
        self, sentences: np.ndarray, outputs: np.ndarray, select: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Call `select` on the prompt and output of each hypothesis, and stack the ids it returns.

        The result is [sentences, beam, count], padded with `_NO_TOKEN`.
        """
        beam = self._options.beam
        selections = [
            select(np.concatenate([self._prompts[sentence], output]))
            for sentence, output in zip(sentences.repeat(beam), outputs)
        ]
        padded = np.full((len(selections), max(map(len, selections))), _NO_TOKEN)
        for row, ids in zip(padded, selections):
            row[: len(ids)] = ids
        return padded.reshape(len(sentences), beam, padded.shape[1])

    def _penalise(self, log_probs: np.ndarray, logsumexp: np.ndarray | None) -> np.ndarray:
        """Apply the repetition penalty to every candidate, in the way that transformers does.

        With several beams the penalty acts on the log-probabilities, and otherwise on the logits.
        """
        penalty = self._options.repetition_penalty
        if self._options.beam > 1 and not self._options.sample:
            return log_probs * penalty
        assert logsumexp is not None
        logits = log_probs + logsumexp
        return np.asarray(np.where(logits < 0, logits * penalty, logits / penalty) - logsumexp)

    def _force_tokens(
        self, candidates: Candidates, sentences: np.ndarray, length: int
    ) -> Candidates:
        """Give each forced token the probability 1, as transformers does."""
        forced = np.full(len(sentences), _NO_TOKEN)
        if length <= self._forced_ids.shape[1]:
            forced = self._forced_ids[sentences, length - 1]
        if self._options.forced_end:
            forced = np.where(self.max_lengths[sentences] == length, self._options.eos_id, forced)
        is_forced = forced != _NO_TOKEN
        if not is_forced.any():
            return candidates
        tokens = np.array(candidates.tokens)
        tokens[is_forced, :, 0] = forced[is_forced, None]
        log_probs = np.array(candidates.log_probs)
        log_probs[is_forced] = -np.inf
        log_probs[is_forced, :, 0] = 0.0
        return Candidates(tokens, log_probs)


def _is_listed(tokens: np.ndarray, listed: np.ndarray, is_whole_vocabulary: bool) -> np.ndarray:
    """Return whether each of `tokens` is among the `listed` ids of its hypothesis."""
    if not is_whole_vocabulary:
        return np.asarray((tokens == np.moveaxis(listed, 2, 0)[..., None]).any(axis=0))
    sentences, beam, vocab_size = tokens.shape
    # An extra last column receives `_NO_TOKEN` and any id outside the vocabulary.
    mask = np.zeros((sentences, beam, vocab_size + 1), bool)
    listed = np.broadcast_to(np.minimum(listed, vocab_size), (sentences, beam, listed.shape[2]))
    np.put_along_axis(mask, listed, True, 2)
    return mask[..., :-1]


def _tokens_that_repeat_an_ngram(history: np.ndarray, ngram_size: int) -> np.ndarray:
    """Return the next tokens that would complete an n-gram that is already in `history`."""
    if len(history) < ngram_size:
        return history[:0]
    ngrams = sliding_window_view(history, ngram_size)
    last_tokens = history[len(history) - ngram_size + 1 :]
    starts_with_last_tokens = (ngrams[:, :-1] == last_tokens).all(axis=1)
    return np.unique(ngrams[starts_with_last_tokens, -1])
