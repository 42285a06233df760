"""AdamW for an NPU, which works on stacks of weights with the same shape.

CANN's fused AdamW takes its learning rate from the host. Our rate is computed on the device, since
it depends on the skipped updates, so that operator would make the host wait in every update.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, mint, ops

from transformer.config.sections.optimizers import AdamConfig
from transformer.model.weight_slices import WeightSlice
from transformer.training.optimizers.update_rule import UpdateRule
from transformer.training.step.clipping import Gradients
from transformer.training.step.gradient_buffers import StackedGradients
from transformer.training.step.state_parameter import StackRow, state_parameter


class StackedAdam(UpdateRule):
    """Computes the step of `Adam` with a few launches for each stack, and one for each weight.

    A checkpoint still holds the moments of each weight under the names that `Adam` uses.
    """

    def __init__(
        self, weights: dict[str, Parameter], config: AdamConfig, bucket_megabytes: float
    ) -> None:
        super().__init__(weights, config)
        self.beta1, self.beta2 = map(float, config.betas)
        self.log_beta1, self.log_beta2 = (math.log(max(beta, 1e-30)) for beta in config.betas)
        self.epsilon = config.epsilon
        self.has_decay = any(
            [config.weight_decay, *(group.weight_decay for group in config.groups)]
        )
        self.stacks = StackedGradients(self.weights, bucket_megabytes)
        self.means = self._new_stacks("mean")
        self.squares = self._new_stacks("square")

    def named_state(self) -> dict[str, Any]:
        return {
            f"{prefix}.{name}": StackRow(stacks[stack], row)
            for prefix, stacks in (("mean", self.means), ("square", self.squares))
            for name, (stack, row) in zip(self.names, self.stacks.locations)
        }

    def state_slices(self, slices: Mapping[str, WeightSlice]) -> dict[str, WeightSlice]:
        return {
            f"{prefix}.{name}": slices[name]
            for prefix in ("mean", "square")
            for name in self.names
            if name in slices
        }

    def construct(
        self, gradients: Gradients, factors: Tensor, rates: Tensor, decays: Tensor, count: Tensor
    ) -> Tensor:
        return self.step_stacks(self.stacks.pack(gradients), factors, rates, decays, count)

    def step_stacks(
        self, gradients: Gradients, factors: Tensor, rates: Tensor, decays: Tensor, count: Tensor
    ) -> Tensor:
        """Update all weights from gradients that `self.stacks` has already packed."""
        # The bias correction is applied to the rates and to epsilon, which are small tensors.
        sqrt_correction2 = ops.sqrt(-ops.expm1(count * self.log_beta2))
        epsilon = sqrt_correction2 * self.epsilon
        step_sizes = self.stacks.per_stack(
            rates * (sqrt_correction2 / ops.expm1(count * self.log_beta1))
        )
        negative_decays = self.stacks.per_stack(-rates * decays) if self.has_decay else ()
        gradient_factors = self.stacks.per_stack(factors)
        weights = self.stacks.pack(self.weights) if self.has_decay else ()
        for stack in range(len(gradients)):
            gradient = gradients[stack] * gradient_factors[stack]
            mean = self.means[stack].mul_(self.beta1).add_(gradient, alpha=1.0 - self.beta1)
            square = self.squares[stack].mul_(self.beta2)
            square = square.add_(gradient * gradient, alpha=1.0 - self.beta2)
            direction = mean / (ops.sqrt(square) + epsilon)
            step = direction * step_sizes[stack]  # The step sizes are negative, because expm1 is.
            if self.has_decay:
                step = mint.addcmul(step, weights[stack], negative_decays[stack])
            for row, index in enumerate(self.stacks.members[stack]):
                self.weights[index].add_(mint.select(step, 0, row))
        return count

    def _new_stacks(self, prefix: str) -> ParameterTuple:
        return ParameterTuple(
            state_parameter(f"{prefix}_stack.{index}", np.zeros(shape, np.float32))
            for index, shape in enumerate(self.stacks.shapes)
        )
