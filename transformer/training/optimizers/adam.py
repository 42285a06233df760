"""AdamW with bias correction. MindSpore's `nn.AdamWeightDecay` has no bias correction."""

from __future__ import annotations

import math

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from transformer.config.sections.optimizers import AdamConfig
from transformer.kernels import cpu_operators
from transformer.training.optimizers.update_rule import UpdateRule
from transformer.training.step.clipping import Gradients, apply_factors


class PortableAdamStep(nn.Cell):
    """Compute the same step as MindSpore's operator `AdamWeightDecay`, from basic operators.

    The cell takes the same arguments as that operator. It first updates the two moments, and then
    subtracts `rate * (mean / (sqrt(square) + epsilon) + decay * weight)` from the weight.
    """

    def construct(
        self,
        weight: Parameter,
        mean: Parameter,
        square: Parameter,
        rate: Tensor,
        beta1: Tensor,
        beta2: Tensor,
        epsilon: Tensor,
        decay: Tensor,
        gradient: Tensor,
    ) -> Tensor:
        new_mean = mean * beta1 + gradient * (1.0 - beta1)
        new_square = square * beta2 + gradient * gradient * (1.0 - beta2)
        ops.assign(mean, new_mean)
        ops.assign(square, new_square)
        step = new_mean / (ops.sqrt(new_square) + epsilon) + weight * decay
        return ops.assign(weight, weight - step * rate)


class Adam(UpdateRule):
    """Update the weights with Adam and decoupled weight decay.

    `kernel` is "fused" for our C++ operator, "stock" for MindSpore's operator, or "portable" for
    `PortableAdamStep`.
    """

    def __init__(self, weights: dict[str, Parameter], config: AdamConfig, kernel: str) -> None:
        super().__init__(weights, config)
        self.beta1, self.beta2 = (Tensor(beta, ms.float32) for beta in config.betas)
        self.log_beta1, self.log_beta2 = (math.log(max(beta, 1e-30)) for beta in config.betas)
        self.epsilon = config.epsilon
        self.is_fused = kernel == "fused"
        if self.is_fused:
            self.operator = cpu_operators.optimizer_step("AdamStep")
        else:
            self.operator = ops.AdamWeightDecay() if kernel == "stock" else PortableAdamStep()
        # These are the moving means of the gradient and of the squared gradient.
        self.means = self.new_state("mean")
        self.squares = self.new_state("square")

    def construct(
        self, gradients: Gradients, factors: Tensor, rates: Tensor, decays: Tensor, count: Tensor
    ) -> Tensor:
        # MindSpore's operator has no bias correction, so the correction is applied to the
        # learning rates, the weight decays and epsilon instead.
        sqrt_correction2 = ops.sqrt(-ops.expm1(count * self.log_beta2))
        rate_correction = sqrt_correction2 / -ops.expm1(count * self.log_beta1)
        rates = rates * rate_correction
        decays = decays / rate_correction
        epsilon = self.epsilon * sqrt_correction2
        if self.is_fused:
            options = ops.stack([self.beta1, self.beta2, epsilon])
            tensors = gradients + self.weights + self.means + self.squares
            return self.operator(options, rates, decays, factors, *tensors)
        gradients = apply_factors(gradients, factors)
        rates = ops.unstack(rates)
        decays = ops.unstack(decays)
        for index in range(len(gradients)):
            self.operator(
                self.weights[index],
                self.means[index],
                self.squares[index],
                rates[index],
                self.beta1,
                self.beta2,
                epsilon,
                decays[index],
                gradients[index],
            )
        return count
