"""Copies of the linear layers' fp32 weights in the compute type, which are cast once an update.

Without them, each micro-batch would cast every weight, and cast its gradient back.
"""

from __future__ import annotations

import mindspore as ms
from mindspore import Parameter, ParameterTuple, Tensor, nn

from transformer.model.linear import Linear
from transformer.model.transformer import Transformer
from transformer.runtime.device import overwrite


class WeightCopies(nn.Cell):
    """Makes the linear layers of `model` compute with copies. A call refreshes the trainable ones.

    The backward pass must take the gradients of the copies. Whoever changes a weight outside the
    graph must call `refresh_from_host`.
    """

    def __init__(self, model: Transformer) -> None:
        super().__init__(auto_prefix=False)
        layers = [cell for _, cell in model.cells_and_names() if isinstance(cell, Linear)]
        layers = [layer for layer in layers if layer.weight.dtype == ms.float32]
        pairs = [(layer.weight, layer.use_weight_copy()) for layer in layers]
        self._pairs = [(weight, copy) for weight, copy in pairs if copy is not None]
        trainable = [(weight, copy) for weight, copy in self._pairs if weight.requires_grad]
        self.weights = ParameterTuple(weight for weight, _ in trainable)
        self.copies = ParameterTuple(copy for _, copy in trainable)
        self.frozen_copies = ParameterTuple(
            copy for weight, copy in self._pairs if not weight.requires_grad
        )

    def construct(self, result: Tensor) -> Tensor:
        """Cast each trainable weight into its copy, and return `result` unchanged."""
        for index in range(len(self.weights)):
            self.copies[index].copy_(self.weights[index])
        return result

    def in_place_of(self, weights: ParameterTuple) -> ParameterTuple:
        """Return `weights`, with each weight that has a copy replaced by that copy."""
        copies: dict[int, Parameter] = {id(weight): copy for weight, copy in self._pairs}
        return ParameterTuple(copies.get(id(weight), weight) for weight in weights)

    def refresh_from_host(self) -> None:
        for weight, copy in self._pairs:
            overwrite(copy, weight.asnumpy())
