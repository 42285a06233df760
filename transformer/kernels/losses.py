"""The output projection and the cross-entropy loss, computed over chunks of tokens.

The logits of a batch would be its largest tensor by far, so only one chunk's logits are in memory
at a time. In shapes, N is tokens, V the vocabulary size and C the hidden size. With R-Drop there
are twice as many states as labels: those of the first pass, followed by those of the second.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import mindspore as ms
from mindspore import Tensor, mint, nn, ops

from transformer.kernels import cpu_operators
from transformer.kernels.ascend_loss import AscendLoss
from transformer.kernels.basic_ops import (
    aclnn_slice,
    cast,
    matmul,
    matmul_tn,
    reshape,
    row_sums,
    total,
    zeros_like,
)
from transformer.kernels.projection import OutputProjection
from transformer.runtime.backend import Backend


class Objective(NamedTuple):
    """The settings that define the loss. The defaults give the plain cross-entropy."""

    vocab_size: int
    smoothing: float = 0.0
    logit_scale: float = 1.0
    soft_cap: float = 0.0  # 0 means that the logits are not capped.
    z_loss: float = 0.0
    r_drop: float = 0.0


class ChunkedLoss(nn.Cell):
    """The base class of the loss kernels. It holds their settings and their helpers for R-Drop."""

    def __init__(self, objective: Objective, backend: Backend) -> None:
        super().__init__()
        self.vocab_size = objective.vocab_size
        self.z_loss = objective.z_loss
        self.r_drop = objective.r_drop
        self.projection = OutputProjection(
            self.vocab_size, backend, objective.logit_scale, objective.soft_cap
        )
        self.chunk_size = backend.loss_chunk
        self.dtype = backend.dtype
        # The smoothed target gives `base_prob` to every token, and adds `label_bonus` to the label.
        self.base_prob = objective.smoothing / (self.vocab_size - 1)
        self.label_bonus = 1.0 - objective.smoothing - self.base_prob
        self.uses_aclnn = backend.uses_aclnn
        self.split_in_two = ops.Split(0, 2)

    def halves(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows of the first pass, and those of the second."""
        if self.uses_aclnn:
            rows = values.shape[0] // 2
            return self.rows(values, 0, rows), self.rows(values, rows, rows)
        return self.split_in_two(values)

    def chunk_of_rows(self, values: Tensor, tokens: int, start: int, offset: int = 0) -> Tensor:
        """Return the rows of the chunk that begins at `start`, after skipping `offset` rows."""
        # `min` cannot be used here, because a `bprop` calls this method.
        length = self.chunk_size if start + self.chunk_size < tokens else tokens - start
        return self.rows(values, offset + start, length)

    def rows(self, values: Tensor, start: int, length: int) -> Tensor:
        if self.uses_aclnn:
            return aclnn_slice(values, 0, start, start + length, 1)
        return values[start : start + length]

    def sum_rows(self, matrix: Tensor) -> Tensor:
        return mint.sum(matrix, 1, True) if self.uses_aclnn else row_sums(matrix)

    def chunk_of_states(self, states: Tensor, tokens: int, start: int) -> Tensor:
        """Return the states of the chunk that begins at `start`, from both passes with R-Drop."""
        first = self.chunk_of_rows(states, tokens, start)
        if states.shape[0] == tokens:
            return first
        return ops.concat((first, self.chunk_of_rows(states, tokens, start, tokens)))

    def repeat_for_passes(self, values: Tensor, chunk: Tensor) -> Tensor:
        """Repeat the per-token `values` if `chunk` holds the states of two passes."""
        return values if values.shape[0] == chunk.shape[0] else ops.concat((values, values))

    def swap_passes(self, values: Tensor) -> Tensor:
        """Swap the two halves of `values`, which come from R-Drop's two forward passes."""
        first, second = self.halves(values)
        return ops.concat((second, first))


class TokenLosses(ChunkedLoss):
    """Computes the loss of each token, [N, 1], from states [N, C], a table and labels [N, 1]."""

    def construct(
        self, states: Tensor, table: Tensor, labels: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        compute_table = self.projection.prepare_table(table)
        tokens = labels.shape[0]
        losses: tuple[Tensor, ...] = ()
        for start in range(0, tokens, self.chunk_size):
            chunk = self.chunk_of_states(states, tokens, start)
            if losses:  # Without this dependency, MindSpore may compute all chunks at once.
                chunk = ops.depend(chunk, losses[-1])
            log_probs, logsumexp = self.projection(chunk, compute_table, bias)
            chunk_labels = self.repeat_for_passes(self.chunk_of_rows(labels, tokens, start), chunk)
            loss = -self.label_bonus * self._label_entries(log_probs, chunk_labels)
            if self.base_prob:
                loss = loss - self.base_prob * self.sum_rows(log_probs)
            if self.z_loss:
                loss = loss + self.z_loss * logsumexp * logsumexp
            if states.shape[0] > tokens:
                log_ratios = log_probs - self.swap_passes(log_probs)
                kl_divergence = self.sum_rows(ops.exp(log_probs) * log_ratios)
                first, second = self.halves(loss + kl_divergence * (self.r_drop / 2))
                loss = (first + second) * 0.5
            losses += (loss,)
        return ops.concat(losses)

    def _label_entries(self, log_probs: Tensor, labels: Tensor) -> Tensor:
        """Return each row's entry [N, 1] for its label."""
        if not self.uses_aclnn:
            return ops.gather_elements(log_probs, 1, labels)
        # A gather along rows as long as these would run on the AI CPU of a 910A.
        row_starts = mint.arange(0, log_probs.size, self.vocab_size, dtype=ms.int64)
        indices = row_starts + cast(reshape(labels, (-1,)), ms.int64)
        return reshape(mint.index_select(reshape(log_probs, (-1,)), 0, indices), (-1, 1))


class PortableLoss(ChunkedLoss):
    """Computes the sum of the tokens' losses, each multiplied by its entry in `weights` [N, 1].

    The backward pass computes each chunk's logits again. It multiplies their gradient by the loss
    scale before the cast to the compute type, so that small probabilities do not become 0 in fp16.
    """

    def __init__(self, objective: Objective, backend: Backend) -> None:
        super().__init__(objective, backend)
        self.token_losses = TokenLosses(objective, backend)
        self.padding = self.projection.padding
        self.transforms_logits = objective.logit_scale != 1 or objective.soft_cap > 0
        self.one_hot = ops.OneHot()
        self.label_prob = Tensor(self.label_bonus + self.base_prob, ms.float32)
        self.other_prob = Tensor(self.base_prob, ms.float32)

    def construct(self, states: Tensor, table: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        losses = self.token_losses(states, table, labels) * weights
        return mint.sum(losses) if self.uses_aclnn else total(losses)

    def bprop(
        self, states: Tensor, table: Tensor, labels: Tensor, weights: Tensor, out: Any, dout: Any
    ) -> Any:
        compute_table = self.projection.prepare_table(table)
        tokens = labels.shape[0]
        has_two_passes = states.shape[0] > tokens
        scaled_weights = weights * (dout * 0.5 if has_two_passes else dout)
        dstates: tuple[Tensor, ...] = ()
        second_pass_dstates: tuple[Tensor, ...] = ()
        dtable = ops.zeros(compute_table.shape, ms.float32)
        for start in range(0, tokens, self.chunk_size):
            # The dependency orders the chunks. It also stops the compiler from reusing the logits
            # of the forward pass, which would keep them in memory.
            chunk = self.chunk_of_states(states, tokens, start)
            chunk = ops.depend(chunk, (dtable, dstates[-1]) if dstates else out)
            chunk_labels = self.repeat_for_passes(self.chunk_of_rows(labels, tokens, start), chunk)
            chunk_labels = reshape(chunk_labels, (-1,))
            chunk_weights = self.chunk_of_rows(scaled_weights, tokens, start)
            logits = self.projection.logits(chunk, compute_table)
            dlogits = self._logit_gradient(logits, ops.depend(chunk_labels, chunk), has_two_passes)
            dlogits = cast(dlogits * self.repeat_for_passes(chunk_weights, chunk), self.dtype)
            if self.padding:
                zeros = ops.zeros((dlogits.shape[0], self.padding), self.dtype)
                dlogits = ops.concat((dlogits, zeros), 1)
            dchunk = cast(matmul(dlogits, compute_table), ms.float32)
            if has_two_passes:
                dchunk, dsecond = self.halves(dchunk)
                second_pass_dstates += (dsecond,)
            dstates += (dchunk,)
            dtable = dtable + cast(matmul_tn(dlogits, cast(chunk, self.dtype)), ms.float32)
        if self.padding:
            dtable = self.rows(dtable, 0, self.vocab_size)
        dstates += second_pass_dstates
        return ops.concat(dstates), dtable, zeros_like(labels), zeros_like(weights)

    def _target_probs(self, labels: Tensor) -> Tensor:
        """Return the smoothed target distribution [N, V]."""
        if not self.uses_aclnn:
            return self.one_hot(labels, self.vocab_size, self.label_prob, self.other_prob)
        is_label = reshape(labels, (-1, 1)) == mint.arange(self.vocab_size, dtype=ms.int32)
        return mint.where(is_label, self.label_prob, self.other_prob)

    def _logit_gradient(self, logits: Tensor, labels: Tensor, has_two_passes: bool) -> Tensor:
        """Return the gradient of each token's loss with respect to `states @ table.T`."""
        log_probs, logsumexp = self.projection.log_probs_and_logsumexp(logits)
        probs = ops.exp(log_probs)
        gradient = probs - self._target_probs(labels)
        if self.z_loss:
            gradient = gradient + probs * (logsumexp * (2 * self.z_loss))
        if has_two_passes:
            log_ratios = log_probs - self.swap_passes(log_probs)
            kl_grad = probs * (log_ratios - self.sum_rows(probs * log_ratios) + 1.0)
            kl_grad = kl_grad - self.swap_passes(probs)
            gradient = gradient + kl_grad * (self.r_drop / 2)
        return (
            gradient * self.projection.logit_derivative(logits)
            if self.transforms_logits
            else gradient
        )


class FusedLoss(ChunkedLoss):
    """Computes the same loss as `PortableLoss` with the C++ operator."""

    def __init__(self, objective: Objective, backend: Backend) -> None:
        super().__init__(objective, backend)
        self._products = backend.cpu_products
        self.loss_with_gradients = cpu_operators.loss(self._products)
        self.options = Tensor(
            [self.label_bonus, self.base_prob, *objective[2:], self.chunk_size], ms.float32
        )

    def skip_table_gradient(self) -> None:
        """Avoid computing the gradient of a frozen table."""
        self.loss_with_gradients = cpu_operators.frozen_loss(self._products)

    def construct(self, states: Tensor, table: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        loss = self.loss_with_gradients(states, table, labels, weights, self.options)[0]
        return reshape(loss, ())


def loss_kernel(objective: Objective, backend: Backend) -> nn.Cell:
    """Return the loss kernel that `backend` selects."""
    if backend.loss == "fused":
        return FusedLoss(objective, backend)
    # A soft cap and R-Drop need elementwise work on all logits, which only `PortableLoss` does.
    if backend.uses_aclnn and not (objective.soft_cap or objective.r_drop):
        vocab_size, smoothing, logit_scale = objective[:3]
        return AscendLoss(vocab_size, smoothing, logit_scale, objective.z_loss, backend)
    return PortableLoss(objective, backend)
