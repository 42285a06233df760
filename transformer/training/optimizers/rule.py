"""What every update rule is made from."""

from __future__ import annotations

import numpy as np
from mindspore import Parameter, ParameterTuple, nn

from transformer.training.update import state_parameter


class UpdateRule(nn.Cell):
    """Moves some weights, and keeps the state that this needs.

    `construct(gradients, factors, rates, decays, count)` takes a gradient for each weight, still to
    be multiplied by its factor. `factors`, `rates` and `decays` are fp32 vectors with a value for
    each weight, and `count` is the number of this update, from 1.
    """

    def __init__(self, weights: dict[str, Parameter]) -> None:
        super().__init__(auto_prefix=False)
        self.weights = ParameterTuple(weights.values())
        self._named_weights = weights
        self._state: dict[str, Parameter] = {}

    def new_state(self, prefix: str) -> ParameterTuple:
        """Zeros like each weight, which checkpoints keep."""
        made = {
            f"{prefix}.{name}": state_parameter(
                f"{prefix}.{name}", np.zeros(weight.shape, np.float32)
            )
            for name, weight in self._named_weights.items()
        }
        self._state.update(made)
        return ParameterTuple(made.values())

    def named_state(self) -> dict[str, Parameter]:
        return self._state
