"""Adam with bias correction, which `nn.AdamWeightDecay` lacks, and decoupled weight decay."""

from __future__ import annotations

import math

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from transformer.config.sections.optimizers import AdamConfig
from transformer.kernels import cpu_operators
from transformer.training.optimizers.update_rule import UpdateRule
from transformer.training.step.clipping import Gradients, scaled


class PortableAdamStep(nn.Cell):
    """weight -= rate * (mean / (sqrt(square) + epsilon) + decay * weight), after the moments."""

    def construct(  # the arguments of MindSpore's fused operator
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
    def __init__(self, weights: dict[str, Parameter], config: AdamConfig, kernel: str) -> None:
        super().__init__(weights, config)
        self.beta1, self.beta2 = (Tensor(beta, ms.float32) for beta in config.betas)
        self.log_beta1, self.log_beta2 = (math.log(max(beta, 1e-30)) for beta in config.betas)
        self.epsilon, self.is_fused = config.epsilon, kernel == "fused"
        if self.is_fused:
            self.operator = cpu_operators.optimizer_step("AdamStep")
        else:
            self.operator = ops.AdamWeightDecay() if kernel == "stock" else PortableAdamStep()
        self.means, self.squares = self.new_state("mean"), self.new_state("square")

    def construct(
        self, gradients: Gradients, factors: Tensor, rates: Tensor, decays: Tensor, count: Tensor
    ) -> Tensor:
        # The stock operator has no bias correction, so it is folded into the three scalars.
        root_correction = ops.sqrt(-ops.expm1(count * self.log_beta2))
        boost = root_correction / -ops.expm1(count * self.log_beta1)
        rates, decays, epsilon = rates * boost, decays / boost, self.epsilon * root_correction
        if self.is_fused:
            options = ops.stack([self.beta1, self.beta2, epsilon])
            tensors = gradients + self.weights + self.means + self.squares
            return self.operator(options, rates, decays, factors, *tensors)
        gradients, rates, decays = (
            scaled(gradients, factors),
            ops.unstack(rates),
            ops.unstack(decays),
        )
        for at in range(len(gradients)):
            self.operator(
                self.weights[at],
                self.means[at],
                self.squares[at],
                rates[at],
                self.beta1,
                self.beta2,
                epsilon,
                decays[at],
                gradients[at],
            )
        return count
