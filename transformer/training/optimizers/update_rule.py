"""The base class of all update rules, such as Adam, Lion or a rule from a user's plugin."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn

from transformer.model.weight_slices import WeightSlice
from transformer.runtime.graph_ops import graph_ops
from transformer.training.step.clipping import Gradients, apply_factors
from transformer.training.step.state_parameter import state_parameter

Shape = tuple[int, ...]


class UpdateRule(nn.Cell):
    """Update `weights` from their gradients, and hold the optimizer state for those weights.

    Most subclasses only implement `step`, which handles one weight. A rule is compiled into the
    training graph. It is not called for an update that overflowed.
    """

    # Set this to True if the rule updates each value of a weight independently of all others. Only
    # then can it train a model that the ranks split. A subclass must set it again for itself.
    is_elementwise = False

    def __init__(self, weights: dict[str, Parameter], options: Any) -> None:
        super().__init__(auto_prefix=False)
        self.weights = ParameterTuple(weights.values())
        self.names = list(weights)
        self._state: dict[str, Parameter] = {}
        self._state_owners: dict[str, str] = {}
        self._graph_ops = graph_ops()

    def new_state(
        self, prefix: str, shape_for: Callable[[Shape], Shape] = tuple, dtype: Any = ms.float32
    ) -> ParameterTuple:
        """Create one tensor of zeros for each weight. Checkpoints store these tensors.

        `shape_for` maps the shape of a weight to the shape of its tensor. By default, the two
        shapes are the same.
        """
        shapes = [shape_for(weight.shape) for weight in self.weights]
        return self.new_state_with_shapes(prefix, shapes, dtype)

    def new_state_with_shapes(
        self, prefix: str, shapes: list[Shape], dtype: Any = ms.float32
    ) -> ParameterTuple:
        """Create one tensor of zeros for each weight, with the shape that `shapes` lists for it."""
        self._state_owners.update({f"{prefix}.{name}": name for name in self.names})
        return ParameterTuple(
            self.new_tensor(f"{prefix}.{name}", shape, dtype)
            for name, shape in zip(self.names, shapes)
        )

    def new_tensor(self, name: str, shape: Shape, dtype: Any = ms.float32) -> Parameter:
        """Create a single tensor of zeros, which checkpoints store under `name`."""
        self._state[name] = state_parameter(name, np.zeros(shape, np.float32), dtype)
        return self._state[name]

    def named_state(self) -> dict[str, Parameter]:
        """Return all tensors that `new_state` and `new_tensor` have created, by name."""
        return self._state

    def state_owners(self) -> dict[str, str]:
        """Map the name of each tensor that `new_state` has created to the name of its weight."""
        return self._state_owners

    def state_slices(self, slices: Mapping[str, WeightSlice]) -> dict[str, WeightSlice]:
        """Return this rank's slice of each tensor of `named_state` that the ranks divide.

        `slices` holds this rank's slice of each weight that the ranks divide.
        """
        return {
            name: slices[owner]
            for name, owner in self._state_owners.items()
            if owner in slices and self._state[name].shape == slices[owner].shape
        }

    def step(self, at: int, gradient: Tensor, rate: Tensor, count: Tensor) -> Tensor:
        """Return the tensor to subtract from `self.weights[at]`, without the weight decay.

        `rate` is the learning rate of that weight. `count` is the number of this update: it starts
        at 1, and does not count skipped updates.
        """
        raise NotImplementedError

    def construct(
        self, gradients: Gradients, factors: Tensor, rates: Tensor, decays: Tensor, count: Tensor
    ) -> Tensor:
        """Multiply each gradient by its factor, and update all weights.

        `factors`, `rates` and `decays` are fp32 vectors with one entry for each weight.
        """
        return self.step_each(apply_factors(gradients, factors), rates, decays, count)

    def step_each(
        self, gradients: Gradients, rates: Tensor, decays: Tensor, count: Tensor
    ) -> Tensor:
        """Apply the weight decay to each weight, and subtract the result of `step` from it."""
        weight_rates = self._graph_ops.unstack(rates)
        decay_factors = self._graph_ops.unstack(1.0 - rates * decays)
        for index in range(len(gradients)):
            step = self.step(index, gradients[index], weight_rates[index], count)
            updated = self.weights[index] * decay_factors[index] - step
            self._graph_ops.assign(self.weights[index], updated)
        return count
