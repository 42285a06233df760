"""The cross-entropy loss for an NPU, with few passes over the logits.

In shapes, N is tokens, V the vocabulary size, P the padded vocabulary size and C the hidden size.

The logits [N, P] stay in the compute type, and only the negative log-likelihood (NLL) of the label
is computed from them. The other terms need only the label's row of the table and the column sums
of the table, so they are computed in fp32 from tensors of shape [N, C]:

    logsumexp = nll + state · label_row
    loss = nll + base_prob * state · (V * label_row - column_sums) + z_loss * logsumexp ** 2
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, nn, ops
from mindspore.ops import auto_generate

from transformer.kernels.basic_ops import aclnn_slice, cast, matmul, matmul_nt, matmul_tn, reshape
from transformer.runtime.backend import Backend

_MASKED_LOGIT = -3e4  # This is the logit of a padding column. It must fit fp16.
_SEED_COLUMNS = 16


class _LogSoftmaxNll(nn.Cell):
    """The NLL from log-softmax and its backward operator, which every chip has.

    The backward operator computes `seed - probs * sum(seed)`. The seed is 0 outside the last
    padding columns, so the real columns get the probabilities times the token's weight. The weight
    includes the loss scale, so that small probabilities do not become 0 in fp16.
    """

    min_padding = _SEED_COLUMNS
    subtracts_label = False

    def __init__(self, width: int, dtype: Any) -> None:
        super().__init__()
        self.width = width
        self.dtype = dtype
        self.log_softmax = ops.LogSoftmax()
        self.log_softmax_backward = auto_generate.LogSoftmaxGrad()
        # With only one column, the unused gradient of that padding row would overflow in fp16.
        self.seed_columns = Tensor(np.arange(width) >= width - _SEED_COLUMNS, dtype)

    def construct(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the NLL [N], in the compute type, and the log-probabilities [N, P]."""
        log_probs = self.log_softmax(logits)
        row_starts = mint.arange(0, labels.shape[0] * self.width, self.width, dtype=ms.int64)
        return -mint.index_select(reshape(log_probs, (-1,)), 0, row_starts + labels), log_probs

    def round_weights(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the input of `logit_gradient`, and the rounded `weights` [N, 1] that it means."""
        seeds = cast(weights * (-1.0 / _SEED_COLUMNS), self.dtype)
        return seeds, cast(seeds, ms.float32) * -float(_SEED_COLUMNS)

    def logit_gradient(self, log_probs: Tensor, labels: Tensor, seeds: Tensor) -> Tensor:
        """Return the weighted probabilities [N, P]. The caller subtracts the label's term."""
        return self.log_softmax_backward(log_probs, seeds * self.seed_columns)


class _CrossEntropyNll(nn.Cell):
    """The NLL from the cross-entropy operators of the A2 and A3, which are the chips with bf16.

    Their gradient subtracts 1 from the label's probability before it is rounded. In bf16, a later
    subtraction would lose the gradient of a token that the model predicts well.
    """

    min_padding = 0
    subtracts_label = True

    def __init__(self) -> None:
        super().__init__()
        self.cross_entropy = auto_generate.CrossEntropyLoss()
        self.cross_entropy_backward = auto_generate.CrossEntropyLossGrad()

    def construct(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the NLL [N], in the compute type, and the log-probabilities [N, P]."""
        outputs = self.cross_entropy(logits, labels, None, "none")
        return outputs[0], outputs[1]

    def logit_gradient(self, log_probs: Tensor, labels: Tensor, seeds: None) -> Tensor:
        """Return the gradient [N, P] of each token's NLL, without a weight.

        The tokens usually have equal weights, so rounding those to bf16 would bias the gradient.
        """
        ones = mint.ones(labels.shape, dtype=log_probs.dtype)
        return self.cross_entropy_backward(ones, log_probs, labels, None, None, None, "none")


class _WeightedLoss(nn.Cell):
    """Computes the weighted sum of the losses. Its other outputs are for its backward pass.

    The backward pass starts with the last chunk, whose log-probabilities are kept. It computes
    those of the other chunks again.
    """

    def __init__(self, vocab_size: int, smoothing: float, z_loss: float, backend: Backend) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self.z_loss = z_loss
        self.base_prob = smoothing / (vocab_size - 1)
        self.uniform_prob = self.base_prob * vocab_size
        self.chunk_size = backend.loss_chunk
        self.dtype = backend.dtype
        is_bf16 = backend.precision == "bf16"
        width = vocab_size + (_CrossEntropyNll if is_bf16 else _LogSoftmaxNll).min_padding
        width += -width % backend.vocabulary_multiple
        self.nll = _CrossEntropyNll() if is_bf16 else _LogSoftmaxNll(width, self.dtype)
        self.subtracts_label = self.nll.subtracts_label
        self.needs_label_rows = bool(smoothing or z_loss or not self.subtracts_label)
        self.padding = width - vocab_size
        self.padding_bias = Tensor(_MASKED_LOGIT * (np.arange(width) >= vocab_size), self.dtype)
        self.embedding_backward = auto_generate.EmbeddingDenseBackward()

    def construct(self, states: Tensor, table: Tensor, labels: Tensor, weights: Tensor) -> Any:
        # states [N, C]; table [V, C]; labels [N], int64; weights [N, 1]
        compute_states = cast(states, self.dtype)
        compute_table = self._prepare_table(table)
        parts: tuple[Tensor, ...] = ()
        log_probs = None
        for start in range(0, labels.shape[0], self.chunk_size):
            chunk = self._chunk(compute_states, start)
            if parts:  # Without this dependency, MindSpore may compute all chunks at once.
                chunk = ops.depend(chunk, parts[-1])
            part, log_probs = self._chunk_nll(chunk, compute_table, self._chunk(labels, start))
            parts += (part,)
        nll = reshape(cast(self._join(parts), ms.float32), (-1, 1))
        losses = nll
        if self.base_prob:
            losses = losses + _row_products(states, self._smoothing_rows(table, labels))
        logsumexp = nll + _row_products(states, mint.index_select(table, 0, labels))
        if self.z_loss:
            losses = losses + logsumexp * logsumexp * self.z_loss
        return mint.sum(losses * weights), logsumexp, log_probs

    def bprop(
        self, states: Tensor, table: Tensor, labels: Tensor, weights: Tensor, out: Any, dout: Any
    ) -> Any:
        token_weights = weights * dout[0]
        nll_weights = token_weights
        if self.z_loss:
            nll_weights = nll_weights + token_weights * out[1] * (2 * self.z_loss)
        seeds = None
        # `label_weights` is the derivative by the label's logit that the NLL kernel leaves out.
        if self.subtracts_label:
            label_weights = token_weights * self.uniform_prob
        else:
            # The label's term must have the same rounding as the probabilities that it cancels.
            seeds, rounded = self.nll.round_weights(nll_weights)
            label_weights = token_weights * self.uniform_prob - rounded
        if self.z_loss:
            label_weights = label_weights + (nll_weights - token_weights)
        dstates, dtable = self._dense_gradients(states, table, labels, nll_weights, seeds, out[2])
        if self.needs_label_rows:
            dstates = dstates + mint.index_select(table, 0, labels) * label_weights
            dtable = dtable + self.embedding_backward(
                states * label_weights, labels, self.vocab_size
            )
        if self.base_prob:
            dstates = dstates - token_weights * self._base_row(table)
            dtable = dtable - mint.sum(states * token_weights, 0) * self.base_prob
        return dstates, dtable, mint.zeros_like(labels), mint.zeros_like(weights)

    def _dense_gradients(
        self,
        states: Tensor,
        table: Tensor,
        labels: Tensor,
        nll_weights: Tensor,
        seeds: Tensor | None,
        last_log_probs: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the fp32 gradients of the states and the table that pass through the logits."""
        compute_states = cast(states, self.dtype)
        compute_table = self._prepare_table(table)
        weighted_states = compute_states
        if seeds is None:
            weighted_states = cast(states * nll_weights, self.dtype)
        parts: tuple[Tensor, ...] = ()
        dtable = None
        last_start = (labels.shape[0] - 1) // self.chunk_size * self.chunk_size
        for start in range(last_start, -1, -self.chunk_size):
            chunk_labels = self._chunk(labels, start)
            log_probs = last_log_probs
            if parts:
                # The dependency orders the chunks. It also stops the compiler from reusing the
                # logits of the forward pass, which would keep them in memory.
                chunk = ops.depend(self._chunk(compute_states, start), (dtable, parts[0]))
                log_probs = self._chunk_nll(chunk, compute_table, chunk_labels)[1]
            chunk_seeds = None if seeds is None else self._chunk(seeds, start)
            if parts and seeds is not None:
                chunk_seeds = ops.depend(chunk_seeds, log_probs)
            dlogits = self.nll.logit_gradient(log_probs, chunk_labels, chunk_seeds)
            product = matmul_tn(dlogits, self._chunk(weighted_states, start))
            if self.padding:
                product = aclnn_slice(product, 0, 0, self.vocab_size, 1)
            product = cast(product, ms.float32)
            dtable = product if dtable is None else dtable + product
            parts = (matmul(dlogits, compute_table),) + parts
        dstates = cast(self._join(parts), ms.float32)
        return dstates * nll_weights if seeds is None else dstates, dtable

    def _prepare_table(self, table: Tensor) -> Tensor:
        table = cast(table, self.dtype)
        if self.padding:
            return mint.cat((table, mint.zeros((self.padding, table.shape[1]), dtype=self.dtype)))
        return table

    def _chunk(self, values: Tensor, start: int) -> Tensor:
        """Return the rows of the chunk that begins at `start`."""
        remaining = values.shape[0] - start
        # `min` cannot be used here, because a `bprop` calls this method.
        length = self.chunk_size if self.chunk_size < remaining else remaining
        return (
            values
            if length == values.shape[0]
            else aclnn_slice(values, 0, start, start + length, 1)
        )

    def _join(self, parts: tuple[Tensor, ...]) -> Tensor:
        return mint.cat(parts) if len(parts) > 1 else parts[0]

    def _chunk_nll(self, chunk: Tensor, compute_table: Tensor, labels: Tensor) -> Any:
        if self.padding:  # The matmul adds the bias, so masking takes no pass over the logits.
            logits = mint.nn.functional.linear(chunk, compute_table, self.padding_bias)
        else:
            logits = matmul_nt(chunk, compute_table)
        return self.nll(logits, labels)

    def _base_row(self, table: Tensor) -> Tensor:
        return mint.sum(table, 0) * self.base_prob  # [C]

    def _smoothing_rows(self, table: Tensor, labels: Tensor) -> Tensor:
        """Return the rows [N, C] whose products with the states are the smoothing terms."""
        return mint.index_select(table, 0, labels) * self.uniform_prob - self._base_row(table)


class AscendLoss(nn.Cell):
    """Computes the same loss as `PortableLoss`, if there is no soft cap and no R-Drop."""

    def __init__(
        self, vocab_size: int, smoothing: float, logit_scale: float, z_loss: float, backend: Backend
    ) -> None:
        super().__init__()
        self.logit_scale = logit_scale
        self.weighted_loss = _WeightedLoss(vocab_size, smoothing, z_loss, backend)

    def construct(self, states: Tensor, table: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        if self.logit_scale != 1:
            states = states * self.logit_scale
        return self.weighted_loss(states, table, cast(reshape(labels, (-1,)), ms.int64), weights)[0]


def _row_products(first: Tensor, second: Tensor) -> Tensor:
    """Return the dot product of each pair of rows, [N, 1]."""
    return mint.sum(first * second, 1, True)
