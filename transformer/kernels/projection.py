"""The output projection, which turns decoder states into logits.

In shapes, N is tokens and V is the vocabulary size.
"""

from __future__ import annotations

import mindspore as ms
from mindspore import Tensor, nn, ops

from transformer.distributed.collectives import Collectives
from transformer.kernels.basic_ops import aclnn_slice, cast, matmul_nt, reshape, transpose
from transformer.kernels.int8.matrix import Int8Matmul
from transformer.runtime.backend import Backend


class OutputProjection(nn.Cell):
    """Computes logits and log-probabilities from decoder states and the output table.

    The logits are multiplied by `scale`. If `cap` is not 0, they then become cap * tanh(logit /
    cap).
    """

    def __init__(
        self, vocab_size: int, backend: Backend, scale: float = 1.0, cap: float = 0.0
    ) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self.dtype = backend.dtype
        self.uses_aclnn = backend.uses_aclnn
        self.scale = scale
        self.cap = cap
        self.padding = -vocab_size % backend.vocabulary_multiple
        self.is_int8 = backend.quantization is not None
        if self.is_int8:
            # The final states have a few very large channels. For T5, rounding them to int8 would
            # cause more error than all the other int8 matmuls together.
            self.int8_matmul = Int8Matmul("weight_only", backend.int8_kernel, self.dtype)
        self.log_softmax = ops.LogSoftmax()
        self.add_bias = ops.BiasAdd()

    def prepare_table(self, table: Tensor) -> Tensor:
        """Cast the table to the compute type, and pad it with zero rows to the chip's alignment.

        The table of a `NarrowTransformer` needs neither, and is returned as it is.
        """
        if self.is_int8:
            return table
        table = cast(table, self.dtype)
        if self.padding and table.shape[0] == self.vocab_size:
            return ops.concat((table, ops.zeros((self.padding, table.shape[1]), self.dtype)))
        return table

    def logits(self, states: Tensor, compute_table: Tensor, bias: Tensor | None = None) -> Tensor:
        states = cast(states, self.dtype)
        if self.is_int8:
            logits = cast(self.int8_matmul(states, compute_table), ms.float32)
        else:
            logits = cast(matmul_nt(states, compute_table), ms.float32)
        if self.padding:  # Remove the padding before the softmax, so that it gets no probability.
            logits = self._first_columns(logits, self.vocab_size)
        if bias is not None:
            logits = logits + bias if self.uses_aclnn else self.add_bias(logits, bias)
        if self.cap:
            # tanh would hide an overflow. The last term is NaN after an overflow, and 0 otherwise.
            return ops.tanh(logits * (self.scale / self.cap)) * self.cap + (logits - logits)
        return logits if self.scale == 1 else logits * self.scale

    def logit_derivative(self, logits: Tensor) -> Tensor | float:
        """Return the derivative of the scaled and capped `logits` with respect to the raw ones."""
        if self.cap:
            return (1.0 - logits * logits / (self.cap * self.cap)) * self.scale
        return self.scale

    def construct(
        self, states: Tensor, compute_table: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities [N, V] and the log-sum-exp of the logits [N, 1]."""
        return self.log_probs_and_logsumexp(self.logits(states, compute_table, bias))

    def log_probs_and_logsumexp(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.log_softmax(logits)
        return log_probs, self._first_columns(logits, 1) - self._first_columns(log_probs, 1)

    def _first_columns(self, matrix: Tensor, count: int) -> Tensor:
        return aclnn_slice(matrix, 1, 0, count, 1) if self.uses_aclnn else matrix[:, :count]


class GatheredProjection(OutputProjection):
    """Computes the logits of the whole vocabulary from this rank's rows of the table and the bias.

    Each tensor parallel rank must call it with the same states. It has no gradient.
    """

    def __init__(self, vocab_size: int, backend: Backend, scale: float, cap: float) -> None:
        super().__init__(vocab_size, backend, scale, cap)
        self.ranks = backend.layout.tensor
        self.share = backend.layout.tensor_share(vocab_size)
        self.local_projection = OutputProjection(self.share, backend, scale, cap)
        self.collectives = Collectives(backend.layout.tensor_group)

    def prepare_table(self, table: Tensor) -> Tensor:
        return self.local_projection.prepare_table(table)

    def logits(self, states: Tensor, compute_table: Tensor, bias: Tensor | None = None) -> Tensor:
        local_logits = self.local_projection.logits(states, compute_table, bias)  # [N, share]
        logits = reshape(self.collectives.gather(local_logits), (self.ranks, -1, self.share))
        logits = reshape(transpose(logits, (1, 0, 2)), (-1, self.ranks * self.share))
        if self.ranks * self.share == self.vocab_size:
            return logits
        return self._first_columns(logits, self.vocab_size)


def whole_vocabulary_projection(
    vocab_size: int, backend: Backend, scale: float, cap: float
) -> OutputProjection:
    """Return the projection that gives all logits, also if the ranks split the output table."""
    kernel = GatheredProjection if backend.layout.tensor > 1 else OutputProjection
    return kernel(vocab_size, backend, scale, cap)
