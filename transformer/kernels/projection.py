"""The output projection with its cross-entropy, over chunks of tokens. N tokens, V pieces, C wide.

The logits of a batch are by far its largest tensor. Here those of one chunk exist at a time.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from transformer.kernels import fused
from transformer.kernels.basic import (
    cast,
    column_sums,
    matmul,
    matmul_nt,
    matmul_tn,
    reshape,
    row_sums,
    total,
)
from transformer.runtime.backend import Backend


class OutputProjection(nn.Cell):
    """Log-probabilities from decoder states."""

    def __init__(self, vocab_size: int, backend: Backend) -> None:
        super().__init__()
        self.vocab_size, self.dtype = vocab_size, backend.dtype
        self.padding = -vocab_size % backend.vocabulary_multiple
        self.log_softmax, self.add_bias = ops.LogSoftmax(), ops.BiasAdd()

    def narrow_table(self, table: Tensor) -> Tensor:
        """The table in the compute type, with zero rows up to the matmul's alignment."""
        table = cast(table, self.dtype)
        if self.padding:
            return ops.concat((table, ops.zeros((self.padding, table.shape[1]), self.dtype)))
        return table

    def construct(self, states: Tensor, narrow_table: Tensor, bias: Tensor | None = None) -> Tensor:
        logits = cast(matmul_nt(cast(states, self.dtype), narrow_table), ms.float32)
        if self.padding:  # cut off before the softmax, so that padded ids get no probability
            logits = logits[:, : self.vocab_size]
        if bias is not None:
            logits = self.add_bias(logits, bias)
        return self.log_softmax(logits)  # [N, V]


class _Chunked(nn.Cell):
    def __init__(self, vocab_size: int, smoothing: float, backend: Backend) -> None:
        super().__init__()
        self.projection = OutputProjection(vocab_size, backend)
        self.vocab_size, self.chunk, self.dtype = vocab_size, backend.loss_chunk, backend.dtype
        # The smoothed target is `everywhere` on every piece, and `on_label` more on the label.
        self.everywhere = smoothing / (vocab_size - 1)
        self.on_label = 1.0 - smoothing - self.everywhere


class TokenLosses(_Chunked):
    """The smoothed cross-entropy of each token, [N, 1], from states [N, C] and labels [N, 1]."""

    def construct(self, states: Tensor, table: Tensor, labels: Tensor) -> Tensor:
        narrow_table = self.projection.narrow_table(table)
        losses: tuple[Tensor, ...] = ()
        for start in range(0, states.shape[0], self.chunk):
            chunk = states[start : start + self.chunk]
            if losses:  # or else all chunks may be computed at once
                chunk = ops.depend(chunk, losses[-1])
            log_probs = self.projection(chunk, narrow_table)
            loss = -self.on_label * ops.gather_elements(
                log_probs, 1, labels[start : start + self.chunk]
            )
            if self.everywhere:
                loss = loss - self.everywhere * row_sums(log_probs)
            losses += (loss,)
        return ops.concat(losses)


class PortableLoss(_Chunked):
    """The sum of the tokens' losses times `weights` [N, 1].

    The backward pass computes each chunk's logits again. It applies the loss scale before it
    narrows their gradient, which is what keeps small probabilities from vanishing in fp16.
    """

    def __init__(self, vocab_size: int, smoothing: float, backend: Backend) -> None:
        super().__init__(vocab_size, smoothing, backend)
        self.token_losses = TokenLosses(vocab_size, smoothing, backend)
        self.padding = self.projection.padding
        self.one_hot = ops.OneHot()
        self.label_share = Tensor(self.on_label + self.everywhere, ms.float32)
        self.other_share = Tensor(self.everywhere, ms.float32)

    def construct(self, states: Tensor, table: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return total(self.token_losses(states, table, labels) * weights)

    def bprop(
        self, states: Tensor, table: Tensor, labels: Tensor, weights: Tensor, out: Any, dout: Any
    ) -> Any:
        narrow_table = self.projection.narrow_table(table)
        scaled_weights = weights * dout
        dstates: tuple[Tensor, ...] = ()
        dtable = ops.zeros(narrow_table.shape, ms.float32)
        for start in range(0, states.shape[0], self.chunk):
            stop = start + self.chunk
            # The order also keeps the compiler from reusing, and so holding, the forward logits.
            chunk = ops.depend(states[start:stop], (dtable, dstates[-1]) if dstates else out)
            chunk_labels = ops.depend(reshape(labels[start:stop], (-1,)), chunk)
            smoothed = self.one_hot(
                chunk_labels, self.vocab_size, self.label_share, self.other_share
            )
            probs = ops.exp(self.projection(chunk, narrow_table))
            dlogits = cast((probs - smoothed) * scaled_weights[start:stop], self.dtype)
            if self.padding:
                zeros = ops.zeros((dlogits.shape[0], self.padding), self.dtype)
                dlogits = ops.concat((dlogits, zeros), 1)
            dstates += (cast(matmul(dlogits, narrow_table), ms.float32),)
            dtable = dtable + cast(matmul_tn(dlogits, cast(chunk, self.dtype)), ms.float32)
        if self.padding:
            dtable = dtable[: self.vocab_size]
        return ops.concat(dstates), dtable, ops.zeros_like(labels), ops.zeros_like(weights)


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
            log_probs = self.projection(chunk, table)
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
    """`PortableLoss` for fp32, with three matmuls a chunk in place of four and one softmax."""

    def __init__(self, vocab_size: int, smoothing: float, backend: Backend) -> None:
        super().__init__()
        self.loss_with_gradients = _LossWithGradients(vocab_size, smoothing, backend)

    def construct(self, states: Tensor, table: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return self.loss_with_gradients(states, table, labels, weights)[0]


class FusedLoss(_Chunked):
    def __init__(self, vocab_size: int, smoothing: float, backend: Backend) -> None:
        super().__init__(vocab_size, smoothing, backend)
        self.loss_with_gradients = fused.loss()
        self.options = Tensor([self.on_label, self.everywhere, self.chunk], ms.float32)

    def construct(self, states: Tensor, table: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return reshape(
            self.loss_with_gradients(states, table, labels, weights, self.options)[0], ()
        )


def loss_kernel(vocab_size: int, smoothing: float, backend: Backend) -> nn.Cell:
    kernel = {"portable": PortableLoss, "cpu": CpuLoss, "fused": FusedLoss}[backend.loss]
    return kernel(vocab_size, smoothing, backend)
