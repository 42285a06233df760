"""The output projection with its loss, over chunks of tokens. N tokens, V pieces, C wide.

The logits of a batch are by far its largest tensor. Here those of one chunk exist at a time. With
R-Drop there are twice as many states as labels: those of one pass, then those of the other.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import mindspore as ms
from mindspore import Tensor, nn, ops

from transformer.kernels import cpu_operators
from transformer.kernels.basic_ops import (
    cast,
    column_sums,
    matmul,
    matmul_tn,
    reshape,
    row_sums,
    total,
)
from transformer.kernels.projection import OutputProjection
from transformer.runtime.backend import Backend


class Objective(NamedTuple):
    vocab_size: int
    smoothing: float = 0.0
    logit_scale: float = 1.0
    soft_cap: float = 0.0  # 0 is none
    z_loss: float = 0.0
    r_drop: float = 0.0


class _Chunked(nn.Cell):
    def __init__(self, objective: Objective, backend: Backend) -> None:
        super().__init__()
        self.vocab_size, smoothing, scale, cap, self.z_loss, self.r_drop = objective
        self.projection = OutputProjection(self.vocab_size, backend, scale, cap)
        self.chunk, self.dtype = backend.loss_chunk, backend.dtype
        # The smoothed target is `everywhere` on every piece, and `on_label` more on the label.
        self.everywhere = smoothing / (self.vocab_size - 1)
        self.on_label = 1.0 - smoothing - self.everywhere
        self.halves = ops.Split(0, 2)

    def some_states(self, states: Tensor, tokens: int, start: int) -> Tensor:
        stop = start + self.chunk if start + self.chunk < tokens else tokens  # a bprop has no min
        if states.shape[0] == tokens:
            return states[start:stop]
        return ops.concat((states[start:stop], states[tokens + start : tokens + stop]))

    def for_each_pass(self, values: Tensor, like: Tensor) -> Tensor:
        return values if values.shape[0] == like.shape[0] else ops.concat((values, values))

    def of_other_pass(self, values: Tensor) -> Tensor:
        first, second = self.halves(values)
        return ops.concat((second, first))


class TokenLosses(_Chunked):
    """The loss of each token, [N, 1], from states [N, C] and labels [N, 1]."""

    def construct(self, states: Tensor, table: Tensor, labels: Tensor) -> Tensor:
        narrow_table, tokens = self.projection.narrow_table(table), labels.shape[0]
        losses: tuple[Tensor, ...] = ()
        for start in range(0, tokens, self.chunk):
            chunk = self.some_states(states, tokens, start)
            if losses:  # or else all chunks may be computed at once
                chunk = ops.depend(chunk, losses[-1])
            log_probs, logsumexp = self.projection(chunk, narrow_table)
            chunk_labels = self.for_each_pass(labels[start : start + self.chunk], chunk)
            loss = -self.on_label * ops.gather_elements(log_probs, 1, chunk_labels)
            if self.everywhere:
                loss = loss - self.everywhere * row_sums(log_probs)
            if self.z_loss:
                loss = loss + self.z_loss * logsumexp * logsumexp
            if states.shape[0] > tokens:
                gaps = log_probs - self.of_other_pass(log_probs)
                first, second = self.halves(
                    loss + row_sums(ops.exp(log_probs) * gaps) * (self.r_drop / 2)
                )
                loss = (first + second) * 0.5
            losses += (loss,)
        return ops.concat(losses)


class PortableLoss(_Chunked):
    """The sum of the tokens' losses times `weights` [N, 1].

    The backward pass computes each chunk's logits again. It applies the loss scale before it
    narrows their gradient, which is what keeps small probabilities from vanishing in fp16.
    """

    def __init__(self, objective: Objective, backend: Backend) -> None:
        super().__init__(objective, backend)
        self.token_losses = TokenLosses(objective, backend)
        self.padding = self.projection.padding
        self.is_bent = objective.logit_scale != 1 or objective.soft_cap > 0
        self.one_hot = ops.OneHot()
        self.label_share = Tensor(self.on_label + self.everywhere, ms.float32)
        self.other_share = Tensor(self.everywhere, ms.float32)

    def construct(self, states: Tensor, table: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return total(self.token_losses(states, table, labels) * weights)

    def bprop(
        self, states: Tensor, table: Tensor, labels: Tensor, weights: Tensor, out: Any, dout: Any
    ) -> Any:
        narrow_table, tokens = self.projection.narrow_table(table), labels.shape[0]
        has_two_passes = states.shape[0] > tokens
        scaled_weights = weights * (dout * 0.5 if has_two_passes else dout)
        dstates: tuple[Tensor, ...] = ()
        of_second_pass: tuple[Tensor, ...] = ()
        dtable = ops.zeros(narrow_table.shape, ms.float32)
        for start in range(0, tokens, self.chunk):
            stop = start + self.chunk
            # The order also keeps the compiler from reusing, and so holding, the forward logits.
            chunk = self.some_states(states, tokens, start)
            chunk = ops.depend(chunk, (dtable, dstates[-1]) if dstates else out)
            chunk_labels = reshape(self.for_each_pass(labels[start:stop], chunk), (-1,))
            logits = self.projection.logits(chunk, narrow_table)
            dlogits = self._gradient(logits, ops.depend(chunk_labels, chunk), has_two_passes)
            dlogits = cast(
                dlogits * self.for_each_pass(scaled_weights[start:stop], chunk), self.dtype
            )
            if self.padding:
                zeros = ops.zeros((dlogits.shape[0], self.padding), self.dtype)
                dlogits = ops.concat((dlogits, zeros), 1)
            dchunk = cast(matmul(dlogits, narrow_table), ms.float32)
            if has_two_passes:
                dchunk, dsecond = self.halves(dchunk)
                of_second_pass += (dsecond,)
            dstates += (dchunk,)
            dtable = dtable + cast(matmul_tn(dlogits, cast(chunk, self.dtype)), ms.float32)
        if self.padding:
            dtable = dtable[: self.vocab_size]
        dstates += of_second_pass
        return ops.concat(dstates), dtable, ops.zeros_like(labels), ops.zeros_like(weights)

    def _gradient(self, logits: Tensor, labels: Tensor, has_two_passes: bool) -> Tensor:
        log_probs, logsumexp = self.projection.normalised(logits)
        probs = ops.exp(log_probs)
        gradient = probs - self.one_hot(labels, self.vocab_size, self.label_share, self.other_share)
        if self.z_loss:
            gradient = gradient + probs * (logsumexp * (2 * self.z_loss))
        if has_two_passes:
            gaps = log_probs - self.of_other_pass(log_probs)
            of_divergences = probs * (gaps - row_sums(probs * gaps) + 1.0) - self.of_other_pass(
                probs
            )
            gradient = gradient + of_divergences * (self.r_drop / 2)
        return gradient * self.projection.slopes(logits) if self.is_bent else gradient


class _LossWithGradients(_Chunked):
    """In fp32 no scale is needed, so the pass that finds the loss finds its gradients too.

    The gradient of the logits is probabilities minus smoothed target. The target's part is
    linear, so it is applied to the small [N, C] and [V, C] results and never spelt out.
    """

    def construct(self, states: Tensor, table: Tensor, labels: Tensor, weights: Tensor) -> Any:
        weighted_states = states * weights
        label_log_probs: tuple[Tensor, ...] = ()
        expected_rows: tuple[Tensor, ...] = ()
        flat_labels = reshape(labels, (-1,))
        dtable = ops.unsorted_segment_sum(
            weighted_states * -self.on_label, flat_labels, self.vocab_size
        )
        for start in range(0, states.shape[0], self.chunk):
            stop = start + self.chunk
            chunk = states[start:stop]
            if start:
                chunk = ops.depend(chunk, (dtable, expected_rows[-1], label_log_probs[-1]))
            log_probs = self.projection(chunk, table)[0]
            probs = ops.exp(log_probs)
            label_log_probs += (ops.gather_elements(log_probs, 1, labels[start:stop]),)
            expected_rows += (matmul(probs, table),)
            dtable = dtable + matmul_tn(probs, weighted_states[start:stop])
        label_rows = ops.gather(table, flat_labels, 0)
        target_rows = label_rows * self.on_label + column_sums(table) * self.everywhere
        # The loss is log-sum-exp minus the target's mean logit, and the label gives the former.
        losses = row_sums(states * (label_rows - target_rows)) - ops.concat(label_log_probs)
        dstates = (ops.concat(expected_rows) - target_rows) * weights
        dtable = dtable - column_sums(weighted_states) * self.everywhere
        return total(losses * weights), dstates, dtable

    def bprop(
        self, states: Tensor, table: Tensor, labels: Tensor, weights: Tensor, out: Any, dout: Any
    ) -> Any:
        return out[1] * dout[0], out[2] * dout[0], ops.zeros_like(labels), ops.zeros_like(weights)


class CpuLoss(nn.Cell):
    """`PortableLoss` for a plain objective in fp32, with one matmul and one softmax fewer."""

    def __init__(self, objective: Objective, backend: Backend) -> None:
        super().__init__()
        self.loss_with_gradients = _LossWithGradients(objective, backend)

    def construct(self, states: Tensor, table: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return self.loss_with_gradients(states, table, labels, weights)[0]


class FusedLoss(_Chunked):
    def __init__(self, objective: Objective, backend: Backend) -> None:
        super().__init__(objective, backend)
        self.loss_with_gradients = cpu_operators.loss(backend.has_bf16_products)
        self.options = Tensor(
            [self.on_label, self.everywhere, *objective[2:], self.chunk], ms.float32
        )

    def construct(self, states: Tensor, table: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return reshape(
            self.loss_with_gradients(states, table, labels, weights, self.options)[0], ()
        )


def loss_kernel(objective: Objective, backend: Backend) -> nn.Cell:
    if backend.loss == "fused":
        return FusedLoss(objective, backend)
    is_plain = objective == Objective(objective.vocab_size, objective.smoothing)
    return (CpuLoss if backend.loss == "cpu" and is_plain else PortableLoss)(objective, backend)
