"""The whole of `beam.py` as one graph, for callers that have no search of their own.

B sentences, K beams, N = B * K hypotheses, S source length, L most output tokens, V pieces.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from transformer.decoding.graphs import EncoderGraph, StepGraph
from transformer.decoding.search.logits_processors import SearchOptions
from transformer.kernels.basic_ops import cast, reshape, row_sums
from transformer.model.transformer import Transformer

_NEVER = -1e9  # in place of minus infinity, so that differences and products stay numbers
_POSSIBLE = -1e6  # all that is above this
_NO_TOKEN = -1


def _where(condition: Tensor, this: Any, that: Any) -> Tensor:
    """`ops.select` wants three equal shapes. This is exact, since each term is kept or made 0."""
    chosen = cast(condition, that.dtype)
    return this * chosen + that * (1 - chosen)


def _count(stop: Any) -> Tensor:
    return cast(ops.range(0, stop, 1), ms.int32)


class _Rules(nn.Cell):
    """As `rules.Rules`, over all pieces."""

    def __init__(self, options: SearchOptions, pieces: int) -> None:
        super().__init__()
        self.min_length, self.ngram = options.min_length, options.no_repeat_ngram
        self.penalty, self.is_greedy = options.repetition_penalty, options.beam == 1
        self.forces_first, self.forces_end = options.forced_first_id is not None, options.forced_end

        def marks(*tokens: int | None) -> np.ndarray:
            return np.isin(np.arange(pieces), [one for one in tokens if one is not None]).astype(
                np.float32
            )

        self.bans, self.end_ban = (
            Tensor(marks(*options.banned_ids) * _NEVER),
            Tensor(marks(options.eos_id) * _NEVER),
        )
        self.only_first = Tensor((1 - marks(options.forced_first_id)) * _NEVER)
        self.only_end = Tensor((1 - marks(options.eos_id)) * _NEVER)

    def construct(
        self,
        log_probs: Tensor,
        logsumexp: Tensor,
        read: Tensor,
        newest: Tensor,
        length: Tensor,
        limits: Tensor,
    ) -> Tensor:
        # read [N, any] ends in column newest [1]; length [1] counts the next token; limits [N, 1]
        if self.penalty != 1:
            log_probs = _where(
                self._marked(read, log_probs) > 0, self._penalised(log_probs, logsumexp), log_probs
            )
        log_probs = log_probs + (
            self.bans + self.end_ban * cast(length <= self.min_length, ms.float32)
        )
        if self.ngram:
            log_probs = log_probs + self._marked(self._repeats(read, newest), log_probs) * _NEVER
        if self.forces_first:
            log_probs = _where(length <= 1, self.only_first, log_probs)
        return _where(limits <= length, self.only_end, log_probs) if self.forces_end else log_probs

    def _penalised(self, log_probs: Tensor, logsumexp: Tensor) -> Tensor:
        if not self.is_greedy:
            return log_probs * self.penalty
        logits = log_probs + logsumexp
        return _where(logits <= 0, logits * self.penalty, logits * (1 / self.penalty)) - logsumexp

    def _repeats(self, read: Tensor, newest: Tensor) -> Tensor:
        """Each token of `read` that follows the tokens with which `read` ends."""
        last = self.ngram - 1
        padded = ops.concat((read[:, :1] * 0 + _NO_TOKEN,) * last + (read,), 1)
        tokens = read
        for back in range(last):
            earlier = padded[:, last - 1 - back : -1 - back]
            is_same = earlier == ops.gather(padded, newest + (last - back), 1)
            tokens = _where(is_same, tokens, tokens * 0 + _NO_TOKEN)
        return tokens

    def _marked(self, tokens: Tensor, like: Tensor) -> Tensor:
        """[N, V]: 1 at each of the row's `tokens`."""
        zeros = ops.zeros_like(like)
        room = ops.concat((zeros[:, :1], zeros), 1)  # the first column is for what is no token
        return ops.tensor_scatter_elements(room, tokens + 1, cast(tokens, ms.float32) * 0 + 1, 1)[
            :, 1:
        ]


class SearchGraph(nn.Cell):
    """Sources and mask [B, S] to the best output's ids [B, L], length, score and log-probability.

    With `has_fixed_shapes` the cache has room for L tokens at once, and otherwise it grows.
    """

    def __init__(self, model: Transformer, options: SearchOptions, has_fixed_shapes: bool) -> None:
        super().__init__(auto_prefix=False)
        self.encoder, self.step = EncoderGraph(model), StepGraph(model)
        self.rules = _Rules(options, model.spec.vocab_size)
        self.has_encoder, self.has_fixed_shapes = model.spec.has_encoder, has_fixed_shapes
        self.beam, self.longest = options.beam, options.max_length
        self.bos_id, self.eos_id = options.bos_id, options.eos_id
        self.window, self.stops_early = options.prompt_window or 0, options.early_stopping
        self.beams = Tensor(np.arange(self.beam), ms.int32)
        self.columns = Tensor(np.arange(self.longest), ms.int32)
        self.more_slots = Tensor([0] * (self.longest if has_fixed_shapes else 1), ms.int32)
        self.shares = Tensor(options.normalised(1.0, np.arange(1, self.longest + 1)), ms.float32)
        self.layers = ops.Split(1, 2 * model.spec.decoder_layers)
        self.one, self.top_k = Tensor([1], ms.int32), ops.TopK(sorted=True)

    def construct(self, source_ids: Tensor, source_mask: Tensor) -> Any:
        encoded = self.encoder(source_ids, source_mask)
        sentences = reshape(_count(source_ids.shape[0]), (-1, 1))
        zeros = sentences * 0  # [B, 1]
        owners = reshape(sentences + self.beams * 0, (-1,))  # [N]: each hypothesis's sentence
        if self.has_encoder:
            memory, lead, limits = encoded, zeros + self.bos_id, zeros + self.longest
            # The compiler wants a length that the loop will change to be unknown from the start.
            slots = self.more_slots if self.has_fixed_shapes else _count(zeros.sum() + 1)
        else:
            memory, lead = (
                (),
                _where(source_mask > 0, source_ids, source_ids * 0 + _NO_TOKEN),
            )
            lengths = cast(row_sums(cast(source_mask > 0, ms.float32)), ms.int32)
            limits = ops.minimum(self.window + 1 - lengths, self.longest)
            slots = ops.concat((_count(source_ids.shape[1]), self.more_slots))
        # One tensor, as a loop cannot carry a tuple. A slot is not seen until a step has filled it.
        cache = ops.gather(ops.gather(ops.concat(encoded, 1), slots, 2), owners, 0)
        lead, own_limits = (
            ops.gather(lead, owners, 0),
            ops.gather(limits, owners, 0),
        )
        position, tokens = (
            _count(lead.shape[1]).max(0, True),
            reshape(lead[:, -1:], (-1,)),
        )
        parents = reshape(sentences * self.beam + self.beams, (-1,))
        outputs = lead[:, :1] * 0 + self.columns * 0 + _NO_TOKEN  # [N, L]
        # The beams start out identical, so only one of them counts.
        live = cast(zeros + ops.minimum(self.beams, 1), ms.float32) * _NEVER  # [B, K]
        ended = live * 0 + _NEVER  # the K best scores of those that have
        ids, score, log_prob = zeros + self.columns * 0 + _NO_TOKEN, ended[:, :1], ended[:, :1]
        is_open, length = zeros + 1, self.one

        while is_open.sum() > 0:
            log_probs, *others = self.step(
                tokens, parents, position, source_mask, *memory, *self.layers(cache)
            )
            is_last = limits <= length
            read = ops.concat((lead, outputs), 1)
            log_probs = self.rules(log_probs, others[-1], read, position, length, own_limits)
            totals, choices, origins = self._extensions(live, log_probs, sentences)
            share = ops.gather(self.shares, length - 1, 0)

            is_eos = choices == self.eos_id
            may_end = ops.logical_and(
                ops.logical_or(is_eos, is_last), ops.logical_and(totals > _POSSIBLE, is_open > 0)
            )
            scores = _where(may_end, totals * share, totals * 0 + _NEVER)[:, : self.beam]
            ended = self.top_k(ops.concat((ended, scores), 1), self.beam)[0]
            best, place = self.top_k(scores, 1)
            origin = reshape(ops.gather_elements(origins, 1, place), (-1,))
            best_ids = self._extended(
                outputs, origin, ops.gather_elements(choices, 1, place), length
            )
            ids = _where(best > score, best_ids, ids)
            log_prob = _where(best > score, ops.gather_elements(totals, 1, place), log_prob)
            score = ops.maximum(best, score)

            live, kept = self.top_k(totals + cast(is_eos, ms.float32) * _NEVER, self.beam)
            tokens = reshape(ops.gather_elements(choices, 1, kept), (-1,))
            parents = reshape(ops.gather_elements(origins, 1, kept), (-1,))
            outputs = self._extended(outputs, parents, tokens, length)
            bar = ended[:, self.beam - 1 :]
            may_improve = bar <= _POSSIBLE if self.stops_early else live[:, :1] * share > bar
            may_go_on = ops.logical_and(ops.logical_not(is_last), live[:, :1] > _POSSIBLE)
            is_open = is_open * cast(ops.logical_and(may_improve, may_go_on), ms.int32)
            cache = self._with_room(ops.concat(others[:-1], 1))
            position, length = position + 1, length + 1
        lengths = cast(row_sums(cast(ids > _NO_TOKEN, ms.float32)), ms.int32)
        return ids, reshape(lengths, (-1,)), reshape(score, (-1,)), reshape(log_prob, (-1,))

    def _extensions(self, live: Tensor, log_probs: Tensor, sentences: Tensor) -> Any:
        """The 2 * K best, each [B, 2 * K]: log-probabilities, tokens, and their parents' rows."""
        values, tokens = self.top_k(log_probs, self.beam + 1)
        width = self.beam * (self.beam + 1)
        totals, places = self.top_k(
            reshape(values + reshape(live, (-1, 1)), (-1, width)), 2 * self.beam
        )
        tokens = ops.gather_elements(reshape(tokens, (-1, width)), 1, places)
        return totals, tokens, sentences * self.beam + places // (self.beam + 1)

    def _extended(self, outputs: Tensor, parents: Tensor, tokens: Tensor, length: Tensor) -> Tensor:
        return _where(
            self.columns == length - 1, reshape(tokens, (-1, 1)), ops.gather(outputs, parents, 0)
        )

    def _with_room(self, cached: Tensor) -> Tensor:
        if self.has_fixed_shapes:
            return cached
        return ops.concat((cached, ops.gather(cached, self.more_slots, 2)), 2)
