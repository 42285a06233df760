"""The output projection: from decoder states to logits. N tokens, V pieces, C wide."""

from __future__ import annotations

import mindspore as ms
from mindspore import Tensor, nn, ops

from transformer.kernels.basic_ops import cast, matmul_nt
from transformer.runtime.backend import Backend


class OutputProjection(nn.Cell):
    """Logits are multiplied by `scale`, and then bent to stay within `cap`, unless that is 0."""

    def __init__(
        self, vocab_size: int, backend: Backend, scale: float = 1.0, cap: float = 0.0
    ) -> None:
        super().__init__()
        self.vocab_size, self.dtype, self.scale, self.cap = vocab_size, backend.dtype, scale, cap
        self.padding = -vocab_size % backend.vocabulary_multiple
        self.log_softmax, self.add_bias = ops.LogSoftmax(), ops.BiasAdd()

    def narrow_table(self, table: Tensor) -> Tensor:
        """The table in the compute type, with zero rows up to the matmul's alignment."""
        table = cast(table, self.dtype)
        if self.padding:
            return ops.concat((table, ops.zeros((self.padding, table.shape[1]), self.dtype)))
        return table

    def logits(self, states: Tensor, narrow_table: Tensor, bias: Tensor | None = None) -> Tensor:
        logits = cast(matmul_nt(cast(states, self.dtype), narrow_table), ms.float32)
        if self.padding:  # cut off before the softmax, so that padded ids get no probability
            logits = logits[:, : self.vocab_size]
        if bias is not None:
            logits = self.add_bias(logits, bias)
        if self.cap:  # the last term is 0, or NaN after an overflow, which tanh would hide
            return ops.tanh(logits * (self.scale / self.cap)) * self.cap + (logits - logits)
        return logits if self.scale == 1 else logits * self.scale

    def slopes(self, logits: Tensor) -> Tensor | float:
        """The derivative of `logits` by the plain product."""
        if self.cap:
            return (1.0 - logits * logits / (self.cap * self.cap)) * self.scale
        return self.scale

    def construct(
        self, states: Tensor, narrow_table: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Log-probabilities [N, V], and what the logits exceed them by, [N, 1]."""
        return self.normalised(self.logits(states, narrow_table, bias))

    def normalised(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.log_softmax(logits)
        return log_probs, logits[:, :1] - log_probs[:, :1]
