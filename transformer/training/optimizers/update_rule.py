"""What every optimizer is made from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from transformer.training.step.clipping import Gradients, scaled
from transformer.training.step.update import state_parameter

Shape = tuple[int, ...]


class UpdateRule(nn.Cell):
    """Moves `weights`, and keeps the state that this needs. It runs in a graph.

    Most rules only say in `step` what to take from one weight. It is not called for an update that
    overflowed.
    """

    def __init__(self, weights: dict[str, Parameter], options: Any) -> None:
        super().__init__(auto_prefix=False)
        self.weights, self.names = ParameterTuple(weights.values()), list(weights)
        self._state: dict[str, Parameter] = {}

    def new_state(
        self, prefix: str, shape_for: Callable[[Shape], Shape] = tuple, dtype: Any = ms.float32
    ) -> ParameterTuple:
        """Zeros for each weight, by default of its shape. Checkpoints keep them."""
        return ParameterTuple(
            self.new_tensor(f"{prefix}.{name}", shape_for(weight.shape), dtype)
            for name, weight in zip(self.names, self.weights)
        )

    def new_tensor(self, name: str, shape: Shape, dtype: Any = ms.float32) -> Parameter:
        self._state[name] = state_parameter(name, np.zeros(shape, np.float32), dtype)
        return self._state[name]

    def named_state(self) -> dict[str, Parameter]:
        return self._state

    def step(self, at: int, gradient: Tensor, rate: Tensor, count: Tensor) -> Tensor:
        """What weight number `at` loses in update number `count`, from 1, beside its decay."""
        raise NotImplementedError

    def construct(
        self, gradients: Gradients, factors: Tensor, rates: Tensor, decays: Tensor, count: Tensor
    ) -> Tensor:
        """Each gradient is still to be multiplied by its factor. The three are fp32 vectors."""
        return self.step_each(scaled(gradients, factors), rates, decays, count)

    def step_each(
        self, gradients: Gradients, rates: Tensor, decays: Tensor, count: Tensor
    ) -> Tensor:
        each_rate, kept = ops.unstack(rates), ops.unstack(1.0 - rates * decays)
        for at in range(len(gradients)):
            step = self.step(at, gradients[at], each_rate[at], count)
            ops.assign(self.weights[at], self.weights[at] * kept[at] - step)
        return count
