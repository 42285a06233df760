"""The beam search of `decoding/search/beam.py` as one graph, so callers need no search code.

The shapes use B sentences, K beams, N = B * K hypotheses, source length S, maximum output length L
and vocabulary size V.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from transformer.decoding.graphs import EncoderGraph, StepGraph
from transformer.decoding.options import SearchOptions
from transformer.kernels.basic_ops import cast, reshape, row_sums
from transformer.model.transformer import Transformer

_IMPOSSIBLE = -1e9  # This replaces minus infinity, so that differences and products are not NaN.
_POSSIBLE_ABOVE = -1e6  # A lower log-probability means that a token was banned.
_NO_TOKEN = -1


def _where(condition: Tensor, if_true: Any, if_false: Any) -> Tensor:
    """Select with broadcasting, which `ops.select` lacks.

    The result is exact, because each term is multiplied by either 1 or 0.
    """
    mask = cast(condition, if_false.dtype)
    return if_true * mask + if_false * (1 - mask)


def _arange(stop: Any) -> Tensor:
    return cast(ops.range(0, stop, 1), ms.int32)


class _LogitsProcessors(nn.Cell):
    """The graph version of `LogitsProcessors`. It always works on the whole vocabulary."""

    def __init__(self, options: SearchOptions, vocab_size: int) -> None:
        super().__init__()
        self.min_length = options.min_length
        self.ngram_size = options.no_repeat_ngram
        self.penalty = options.repetition_penalty
        self.renormalizes = options.renormalizes
        self.is_greedy = options.beam == 1
        self.forces_first = options.forced_first_id is not None
        self.forces_end = options.forced_end

        def mask_of(*tokens: int | None) -> np.ndarray:
            ids = [token for token in tokens if token is not None]
            return np.isin(np.arange(vocab_size), ids).astype(np.float32)

        self.bans = Tensor(mask_of(*options.banned_ids) * _IMPOSSIBLE)
        self.end_ban = Tensor(mask_of(*options.eos_ids) * _IMPOSSIBLE)
        self.only_first = Tensor((1 - mask_of(options.forced_first_id)) * _IMPOSSIBLE)
        self.only_end = Tensor((1 - mask_of(options.eos_id)) * _IMPOSSIBLE)

    def construct(
        self,
        log_probs: Tensor,
        logsumexp: Tensor,
        history: Tensor,
        last_column: Tensor,
        length: Tensor,
        max_lengths: Tensor,
    ) -> Tensor:
        # history [N, any] holds the prompt and the output, and its newest token is in
        # last_column [1]. length [1] includes the next token. max_lengths is [N, 1].
        if self.penalty != 1:
            is_seen = self._token_mask(history, log_probs) > 0
            log_probs = _where(is_seen, self._penalise(log_probs, logsumexp), log_probs)
        is_too_short = cast(length <= self.min_length, ms.float32)
        log_probs = log_probs + (self.bans + self.end_ban * is_too_short)
        if self.ngram_size:
            repeats = self._tokens_that_repeat_an_ngram(history, last_column)
            log_probs = log_probs + self._token_mask(repeats, log_probs) * _IMPOSSIBLE
        if self.renormalizes:
            log_probs = ops.log_softmax(log_probs, -1)
        if self.forces_first:
            log_probs = _where(length <= 1, self.only_first, log_probs)
        if self.forces_end:
            log_probs = _where(max_lengths <= length, self.only_end, log_probs)
        return log_probs

    def _penalise(self, log_probs: Tensor, logsumexp: Tensor) -> Tensor:
        if not self.is_greedy:
            return log_probs * self.penalty
        logits = log_probs + logsumexp
        return _where(logits <= 0, logits * self.penalty, logits * (1 / self.penalty)) - logsumexp

    def _tokens_that_repeat_an_ngram(self, history: Tensor, last_column: Tensor) -> Tensor:
        """Keep the tokens of `history` that would repeat an n-gram. Set the rest to `_NO_TOKEN`."""
        context_size = self.ngram_size - 1
        padded = ops.concat((history[:, :1] * 0 + _NO_TOKEN,) * context_size + (history,), 1)
        tokens = history
        for offset in range(context_size):
            earlier = padded[:, context_size - 1 - offset : -1 - offset]
            is_same = earlier == ops.gather(padded, last_column + (context_size - offset), 1)
            tokens = _where(is_same, tokens, tokens * 0 + _NO_TOKEN)
        return tokens

    def _token_mask(self, tokens: Tensor, like: Tensor) -> Tensor:
        """Return a mask [N, V] that is 1 for the ids in each row of `tokens`."""
        zeros = ops.zeros_like(like)
        mask = ops.concat((zeros[:, :1], zeros), 1)  # An extra first column receives `_NO_TOKEN`.
        mask = ops.tensor_scatter_elements(mask, tokens + 1, cast(tokens, ms.float32) * 0 + 1, 1)
        return mask[:, 1:]


class SearchGraph(nn.Cell):
    """Runs the encoder and a whole beam search on source ids and their mask, each [B, S].

    The outputs are the ids [B, L], length, score and log-probability of each best hypothesis.
    With `has_fixed_shapes`, the KV cache has L free slots from the start. Otherwise it grows by
    one slot in each step.
    """

    def __init__(self, model: Transformer, options: SearchOptions, has_fixed_shapes: bool) -> None:
        super().__init__(auto_prefix=False)
        self.encoder = EncoderGraph(model)
        self.step = StepGraph(model)
        self.processors = _LogitsProcessors(options, model.spec.vocab_size)
        self.has_encoder = model.spec.has_encoder
        self.has_fixed_shapes = has_fixed_shapes
        self.beam = options.beam
        self.max_length = options.max_length
        self.bos_id = options.bos_id
        self.eos_id = options.eos_id
        self.other_eos_ids = options.other_eos_ids
        self.eos_count = len(options.eos_ids)
        self.prompt_window = options.prompt_window or 0
        self.early_stopping = options.early_stopping
        self.beam_indices = Tensor(np.arange(self.beam), ms.int32)
        self.columns = Tensor(np.arange(self.max_length), ms.int32)
        # New cache slots are made by gathering slot 0 with these indices.
        self.extra_slots = Tensor([0] * (self.max_length if has_fixed_shapes else 1), ms.int32)
        lengths = np.arange(1, self.max_length + 1)
        self.length_factors = Tensor(options.apply_length_penalty(1.0, lengths), ms.float32)
        self.split_cache = ops.Split(1, 2 * model.spec.decoder_layers)
        self.first_length = Tensor([1], ms.int32)
        self.top_k = ops.TopK(sorted=True)

    def construct(self, source_ids: Tensor, source_mask: Tensor) -> Any:
        encoded = self.encoder(source_ids, source_mask)
        sentences = reshape(_arange(source_ids.shape[0]), (-1, 1))
        zeros = sentences * 0  # [B, 1]
        hypothesis_sentences = reshape(sentences + self.beam_indices * 0, (-1,))  # [N]
        if self.has_encoder:
            cross_kv = encoded
            prompts = zeros + self.bos_id
            max_lengths = zeros + self.max_length
            # If the loop changes a length, the compiler needs it to be dynamic from the start.
            slots = self.extra_slots if self.has_fixed_shapes else _arange(zeros.sum() + 1)
        else:
            cross_kv = ()
            prompts = _where(source_mask > 0, source_ids, source_ids * 0 + _NO_TOKEN)
            prompt_lengths = cast(row_sums(cast(source_mask > 0, ms.float32)), ms.int32)
            max_lengths = ops.minimum(self.prompt_window + 1 - prompt_lengths, self.max_length)
            slots = ops.concat((_arange(source_ids.shape[1]), self.extra_slots))
        # The cache is one tensor, because a loop cannot carry a tuple. The first values in a new
        # slot do not matter, because attention sees a slot only after a step has filled it.
        cache = ops.gather(ops.gather(ops.concat(encoded, 1), slots, 2), hypothesis_sentences, 0)
        prompts = ops.gather(prompts, hypothesis_sentences, 0)
        hypothesis_max_lengths = ops.gather(max_lengths, hypothesis_sentences, 0)
        position = _arange(prompts.shape[1]).max(0, True)
        tokens = reshape(prompts[:, -1:], (-1,))
        parents = reshape(sentences * self.beam + self.beam_indices, (-1,))
        outputs = prompts[:, :1] * 0 + self.columns * 0 + _NO_TOKEN  # [N, L]
        # `live` [B, K] holds the log-probabilities of the live hypotheses. All beams are identical
        # at the start, so only the first is used.
        live = cast(zeros + ops.minimum(self.beam_indices, 1), ms.float32) * _IMPOSSIBLE
        finished_scores = live * 0 + _IMPOSSIBLE  # [B, K], best first
        best_ids = zeros + self.columns * 0 + _NO_TOKEN
        best_score = finished_scores[:, :1]
        best_log_prob = finished_scores[:, :1]
        is_unfinished = zeros + 1
        length = self.first_length

        while is_unfinished.sum() > 0:
            # `step_outputs` holds the tensors of the new cache, and then the logsumexp.
            log_probs, *step_outputs = self.step(
                tokens, parents, position, source_mask, *cross_kv, *self.split_cache(cache)
            )
            reached_limit = max_lengths <= length
            history = ops.concat((prompts, outputs), 1)
            log_probs = self.processors(
                log_probs, step_outputs[-1], history, position, length, hypothesis_max_lengths
            )
            totals, next_tokens, next_parents = self._best_extensions(live, log_probs, sentences)
            length_factor = ops.gather(self.length_factors, length - 1, 0)

            # Record the extensions that end here, and keep the best finished hypothesis.
            is_eos = next_tokens == self.eos_id
            for eos_id in self.other_eos_ids:
                is_eos = ops.logical_or(is_eos, next_tokens == eos_id)
            ends = ops.logical_and(
                ops.logical_or(is_eos, reached_limit),
                ops.logical_and(totals > _POSSIBLE_ABOVE, is_unfinished > 0),
            )
            scores = _where(ends, totals * length_factor, totals * 0 + _IMPOSSIBLE)[:, : self.beam]
            finished_scores = self.top_k(ops.concat((finished_scores, scores), 1), self.beam)[0]
            new_score, column = self.top_k(scores, 1)
            new_parent = reshape(ops.gather_elements(next_parents, 1, column), (-1,))
            new_token = ops.gather_elements(next_tokens, 1, column)
            new_ids = self._append_tokens(outputs, new_parent, new_token, length)
            is_better = new_score > best_score
            best_ids = _where(is_better, new_ids, best_ids)
            best_log_prob = _where(is_better, ops.gather_elements(totals, 1, column), best_log_prob)
            best_score = ops.maximum(new_score, best_score)

            # The K best extensions that are not the end token stay live.
            live, kept = self.top_k(totals + cast(is_eos, ms.float32) * _IMPOSSIBLE, self.beam)
            tokens = reshape(ops.gather_elements(next_tokens, 1, kept), (-1,))
            parents = reshape(ops.gather_elements(next_parents, 1, kept), (-1,))
            outputs = self._append_tokens(outputs, parents, tokens, length)
            score_to_beat = finished_scores[:, self.beam - 1 :]
            if self.early_stopping:
                may_improve = score_to_beat <= _POSSIBLE_ABOVE
            else:
                may_improve = live[:, :1] * length_factor > score_to_beat
            may_continue = ops.logical_and(
                ops.logical_not(reached_limit), live[:, :1] > _POSSIBLE_ABOVE
            )
            continues = cast(ops.logical_and(may_improve, may_continue), ms.int32)
            is_unfinished = is_unfinished * continues
            cache = self._grow_cache(ops.concat(step_outputs[:-1], 1))
            position = position + 1
            length = length + 1
        lengths = cast(row_sums(cast(best_ids > _NO_TOKEN, ms.float32)), ms.int32)
        return (
            best_ids,
            reshape(lengths, (-1,)),
            reshape(best_score, (-1,)),
            reshape(best_log_prob, (-1,)),
        )

    def _best_extensions(self, live: Tensor, log_probs: Tensor, sentences: Tensor) -> Any:
        """Return the best extensions' log-probabilities, tokens and parents.

        Each result is [B, (1 + number of end tokens) * K], so K extensions can stay live.
        """
        choices = self.beam + self.eos_count
        values, tokens = self.top_k(log_probs, choices)
        width = self.beam * choices
        totals, indices = self.top_k(
            reshape(values + reshape(live, (-1, 1)), (-1, width)), (1 + self.eos_count) * self.beam
        )
        tokens = ops.gather_elements(reshape(tokens, (-1, width)), 1, indices)
        return totals, tokens, sentences * self.beam + indices // choices

    def _append_tokens(
        self, outputs: Tensor, parents: Tensor, tokens: Tensor, length: Tensor
    ) -> Tensor:
        """Return the rows `parents` of `outputs`, with `tokens` written to column `length - 1`."""
        return _where(
            self.columns == length - 1, reshape(tokens, (-1, 1)), ops.gather(outputs, parents, 0)
        )

    def _grow_cache(self, cache: Tensor) -> Tensor:
        if self.has_fixed_shapes:
            return cache
        return ops.concat((cache, ops.gather(cache, self.extra_slots, 2)), 2)
