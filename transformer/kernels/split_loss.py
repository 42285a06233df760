"""The training loss for an output table whose vocabulary is split over tensor parallel ranks.

Each rank reduces the logits of its tokens to a few statistics, and one gather of those completes
the loss. In shapes, N is tokens (twice as many with R-Drop), V this rank's share of the
vocabulary, and R the tensor parallel ranks.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, nn, ops

from transformer.distributed.collectives import Collectives
from transformer.kernels.basic_ops import (
    aclnn_slice,
    cast,
    matmul,
    matmul_tn,
    reshape,
    total,
    transpose,
    zeros_like,
)
from transformer.kernels.losses import ChunkedLoss, Objective
from transformer.runtime.backend import Backend

_PADDING_LOGIT = -1e9  # The logits are fp32, where this gives a probability of exactly 0.


class _LocalStatistics(ChunkedLoss):
    """Computes four statistics [N, 4] of this rank's logits, one chunk of tokens at a time.

    They are the log-sum-exp, the label's logit (0 if another rank has the label), the sum of the
    logits, and for R-Drop the mean difference to the other pass's logits under the local softmax.
    """

    def __init__(self, objective: Objective, backend: Backend) -> None:
        layout = backend.layout
        share = layout.tensor_share(objective.vocab_size)
        super().__init__(objective._replace(vocab_size=share), backend)
        ids = np.arange(layout.tensor_rank * share, (layout.tensor_rank + 1) * share)
        is_real = ids < objective.vocab_size
        self.ids = Tensor(ids.astype(np.int32))
        self.is_real = Tensor(is_real.astype(np.float32))
        self.padding_bias = Tensor(np.where(is_real, 0, _PADDING_LOGIT).astype(np.float32))
        self.padding = self.projection.padding
        self.transforms_logits = objective.logit_scale != 1 or objective.soft_cap > 0

    def construct(self, states: Tensor, table: Tensor, labels: Tensor) -> Tensor:
        compute_table = self.projection.prepare_table(table)
        tokens = labels.shape[0]
        first_pass: tuple[Tensor, ...] = ()
        second_pass: tuple[Tensor, ...] = ()
        for start in range(0, tokens, self.chunk_size):
            chunk = self.chunk_of_states(states, tokens, start)
            if first_pass:  # Without this dependency, MindSpore may compute all chunks at once.
                chunk = ops.depend(chunk, first_pass[-1])
            logits = self.projection.logits(chunk, compute_table)
            probs, logsumexp = self._softmax(logits)
            label_logit = self.sum_rows(logits * self._is_label(labels, start, chunk))
            logit_sum = self.sum_rows(logits * self.is_real)
            if states.shape[0] > tokens:
                difference = self.sum_rows(probs * (logits - self.swap_passes(logits)))
                columns = ops.concat((logsumexp, label_logit, logit_sum, difference), 1)
                columns, second = self.halves(columns)
                second_pass += (second,)
            else:
                zeros = zeros_like(logit_sum)
                columns = ops.concat((logsumexp, label_logit, logit_sum, zeros), 1)
            first_pass += (columns,)
        return ops.concat(first_pass + second_pass)

    def bprop(self, states: Tensor, table: Tensor, labels: Tensor, out: Any, dout: Any) -> Any:
        compute_table = self.projection.prepare_table(table)
        tokens = labels.shape[0]
        has_two_passes = states.shape[0] > tokens
        dstates: tuple[Tensor, ...] = ()
        second_pass_dstates: tuple[Tensor, ...] = ()
        dtable = ops.zeros(compute_table.shape, ms.float32)
        for start in range(0, tokens, self.chunk_size):
            # The dependency orders the chunks, and stops the compiler from keeping their logits.
            chunk = self.chunk_of_states(states, tokens, start)
            chunk = ops.depend(chunk, (dtable, dstates[-1]) if dstates else dout)
            dlogits = self._logit_gradient(
                self.projection.logits(chunk, compute_table),
                self._is_label(labels, start, chunk),
                self.chunk_of_states(dout, tokens, start),
                has_two_passes,
            )
            dlogits = cast(dlogits, self.dtype)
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
        return ops.concat(dstates + second_pass_dstates), dtable, zeros_like(labels)

    def _softmax(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the probabilities [N, V] among this rank's tokens, and their log-sum-exp."""
        log_probs, logsumexp = self.projection.log_probs_and_logsumexp(logits + self.padding_bias)
        return ops.exp(log_probs), logsumexp

    def _is_label(self, labels: Tensor, start: int, chunk: Tensor) -> Tensor:
        """Return [N, V], which is 1 at the label of each token of a chunk, and otherwise 0."""
        chunk_labels = self.chunk_of_rows(labels, labels.shape[0], start)
        chunk_labels = ops.depend(self.repeat_for_passes(chunk_labels, chunk), chunk)
        return cast(chunk_labels == self.ids, ms.float32)

    def _logit_gradient(
        self, logits: Tensor, is_label: Tensor, dstatistics: Tensor, has_two_passes: bool
    ) -> Tensor:
        dlogsumexp, dlabel, dsum, ddifference = _columns(dstatistics, self.uses_aclnn)
        probs = self._softmax(logits)[0]
        gradient = probs * dlogsumexp + is_label * dlabel + self.is_real * dsum
        if has_two_passes:
            differences = logits - self.swap_passes(logits)
            weighted = probs * ddifference
            centred = differences - self.sum_rows(probs * differences)
            gradient = gradient + weighted * (centred + 1.0) - self.swap_passes(weighted)
        if self.transforms_logits:
            return gradient * self.projection.logit_derivative(logits)
        return gradient


class _LossFromStatistics(ChunkedLoss):
    """Gathers the ranks' statistics, and returns the loss and its gradient for this rank's."""

    def __init__(self, objective: Objective, backend: Backend) -> None:
        super().__init__(objective, backend)
        self.collectives = Collectives(backend.layout.tensor_group)
        self.ranks = backend.layout.tensor
        self.sum = mint.sum if backend.uses_aclnn else total

    def construct(self, statistics: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        gathered = self.collectives.gather(statistics)  # [R * N, 4]
        logsumexps, label_logits, logit_sums, differences = [
            transpose(reshape(column, (self.ranks, -1)), (1, 0))  # [N, R]
            for column in _columns(gathered, self.uses_aclnn)
        ]
        log_shares, logsumexp = self.projection.log_probs_and_logsumexp(logsumexps)
        # The KL divergence of a pass is this difference, plus the other pass's log-sum-exp, minus
        # its own. Those two terms cancel in the sum over both passes.
        difference = self.sum_rows(ops.exp(log_shares) * differences)
        kl_weight = self.r_drop / 2
        losses = (
            logsumexp * (1.0 + self.z_loss * logsumexp)
            - self.label_bonus * self.sum_rows(label_logits)
            - self.base_prob * self.sum_rows(logit_sums)
            + kl_weight * difference
        )

        local_logsumexp, _, _, local_difference = _columns(statistics, self.uses_aclnn)
        share = ops.exp(local_logsumexp - logsumexp) * weights
        slope = 1.0 + 2 * self.z_loss * logsumexp + kl_weight * (local_difference - difference)
        gradient = ops.concat(
            (
                share * slope,
                weights * -self.label_bonus,
                weights * -self.base_prob,
                share * kl_weight,
            ),
            1,
        )
        return self.sum(losses * weights), gradient

    def bprop(self, statistics: Tensor, weights: Tensor, out: Any, dout: Any) -> Any:
        return out[1] * dout[0], zeros_like(weights)


class SplitLoss(nn.Cell):
    """Computes the loss of `PortableLoss` from this rank's rows of the output table.

    The gradient of the states covers only this rank's rows, so the model must sum it over ranks.
    """

    def __init__(self, objective: Objective, backend: Backend) -> None:
        super().__init__()
        self.statistics = _LocalStatistics(objective, backend)
        self.loss = _LossFromStatistics(objective, backend)

    def construct(self, states: Tensor, table: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        if states.shape[0] > labels.shape[0]:
            weights = ops.concat((weights, weights)) * 0.5
        return self.loss(self.statistics(states, table, labels), weights)[0]


def _columns(statistics: Tensor, uses_aclnn: bool) -> Any:
    """Return the four columns of `statistics`, each [N, 1]."""
    if uses_aclnn:
        return [aclnn_slice(statistics, 1, column, column + 1, 1) for column in range(4)]
    return ops.split(statistics, 1, 1)
