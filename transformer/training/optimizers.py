"""Adam and AdamW with bias correction, which `nn.AdamWeightDecay` lacks, and Muon."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from transformer.config.schema import MuonConfig, OptimizerConfig
from transformer.kernels.basic import (
    batch_matmul,
    batch_matmul_nt,
    cast,
    reshape,
    row_sums,
    transpose,
)
from transformer.model.parts import Linear
from transformer.model.transformer import Transformer
from transformer.runtime.backend import widest_matmul_dtype
from transformer.training.update import state_parameter

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's quintic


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


class AdamW(nn.Optimizer):
    """Adam, with decoupled weight decay on matrices and tables but not on norms and biases."""

    def __init__(
        self,
        weights: dict[str, Parameter],
        schedule: nn.Cell,
        config: OptimizerConfig,
        fused: bool,
        left_out: frozenset[str] = frozenset(),
    ) -> None:
        super().__init__(schedule, list(weights.values()))
        self.decay = float(getattr(config, "weight_decay", 0.0))
        self.beta1, self.beta2 = (Tensor(beta, ms.float32) for beta in config.betas)
        self.log_beta1, self.log_beta2 = (math.log(max(beta, 1e-30)) for beta in config.betas)
        self.epsilon = config.epsilon
        self.adam_step = ops.AdamWeightDecay() if fused else PortableAdamStep()
        own = {name: weight for name, weight in weights.items() if name not in left_out}
        self.adam_indices = tuple(at for at, name in enumerate(weights) if name in own)
        self.means = _zeros_like("mean", own)
        self.squares = _zeros_like("square", own)
        self.last_rate = state_parameter("last_rate", 0.0)
        self._state = {one.name: one for one in (*self.means, *self.squares)}

    def construct(self, gradients: tuple[Tensor, ...]) -> Tensor:
        rate = self.get_lr()
        ops.assign(self.last_rate, rate)
        self.step_matrices(gradients, rate)
        # The fused operator has no bias correction, so it is folded into the three scalars.
        count = cast(reshape(self.global_step, ()), ms.float32) + 1
        root_correction = ops.sqrt(-ops.expm1(count * self.log_beta2))
        boost = root_correction / -ops.expm1(count * self.log_beta1)
        boosted_rate, epsilon = rate * boost, self.epsilon * root_correction
        matrix_decay, no_decay = self.decay / boost, ops.zeros_like(boost)
        for own in range(len(self.adam_indices)):
            weight = self.parameters[self.adam_indices[own]]
            self.adam_step(
                weight,
                self.means[own],
                self.squares[own],
                boosted_rate,
                self.beta1,
                self.beta2,
                epsilon,
                matrix_decay if weight.ndim > 1 else no_decay,
                gradients[self.adam_indices[own]],
            )
        return ops.assign_add(self.global_step, self.global_step_increase_tensor)

    def step_matrices(self, gradients: tuple[Tensor, ...], rate: Tensor) -> Tensor:
        """Update the weights that were left out."""
        return rate

    def named_state(self) -> dict[str, Parameter]:
        return {"applied_updates": self.global_step, "last_rate": self.last_rate, **self._state}


class Muon(AdamW):
    """Orthogonalised Nesterov momentum for the layers' matrices, and AdamW for the rest.

    `blocks` names those matrices, each with the number of matrices stacked in it: Q, K and V are
    orthogonalised apart. Steps are scaled to the size of AdamW's, so one rate serves both.
    """

    def __init__(
        self,
        weights: dict[str, Parameter],
        schedule: nn.Cell,
        config: MuonConfig,
        fused: bool,
        blocks: dict[str, int],
    ) -> None:
        super().__init__(weights, schedule, config, fused, left_out=frozenset(blocks))
        self.momentum, self.iterations = config.momentum, config.newton_schulz_steps
        self.matmul_dtype = widest_matmul_dtype()
        self.velocities = _zeros_like("velocity", {name: weights[name] for name in blocks})
        self._state.update({one.name: one for one in self.velocities})
        # Matrices of one shape are orthogonalised together, in a few large batched matmuls.
        groups = defaultdict(list)
        for own, (name, count) in enumerate(blocks.items()):
            rows, columns = weights[name].shape
            groups[rows // count, columns].append((list(weights).index(name), own))
        self.groups = tuple((shape, tuple(members)) for shape, members in groups.items())

    def step_matrices(self, gradients: tuple[Tensor, ...], rate: Tensor) -> Tensor:
        kept = 1.0 - rate * self.decay
        for shape, members in self.groups:
            directions: tuple[Tensor, ...] = ()
            for index, own in members:
                velocity = self.velocities[own] * self.momentum + gradients[index]
                ops.assign(self.velocities[own], velocity)
                directions += (velocity * self.momentum + gradients[index],)
            matrices = reshape(ops.concat(directions), (-1, shape[0], shape[1]))
            steps = self._orthogonalised(matrices) * (rate * (0.2 * max(shape) ** 0.5))
            steps = reshape(steps, (-1, shape[1]))
            start = 0
            for index, _ in members:
                weight = self.parameters[index]
                ops.assign(weight, weight * kept - ops.slice(steps, (start, 0), weight.shape))
                start += weight.shape[0]
        return rate

    def _orthogonalised(self, x: Tensor) -> Tensor:
        """Push the singular values of each matrix in [count, rows, columns] towards 1."""
        is_tall = x.shape[1] > x.shape[2]
        if is_tall:  # so that the Gram matrix is the smaller one
            x = transpose(x, (0, 2, 1))
        flat = reshape(x, (x.shape[0], -1))
        flat = flat * (1.0 / ops.maximum(ops.sqrt(row_sums(flat * flat)), 1e-7))
        x = cast(reshape(flat, x.shape), self.matmul_dtype)
        linear, cubic, quintic = _NEWTON_SCHULZ
        for _ in range(self.iterations):
            gram = batch_matmul_nt(x, x)
            x = x * linear + batch_matmul(gram * cubic + batch_matmul(gram, gram) * quintic, x)
        x = cast(x, ms.float32)
        return transpose(x, (0, 2, 1)) if is_tall else x


def build_optimizer(
    model: Transformer, schedule: Any, config: OptimizerConfig, fused: bool
) -> AdamW:
    weights = model.trainable_weights()
    blocks = {
        f"{name}.{matrix}": cell.blocks if matrix == "weight" else 1
        for name, cell in model.cells_and_names()
        for matrix in ("weight", "lora_a", "lora_b")
        if isinstance(cell, Linear) and f"{name}.{matrix}" in weights
    }
    if isinstance(config, MuonConfig) and blocks:
        return Muon(weights, schedule, config, fused, blocks)
    return AdamW(weights, schedule, config, fused)


def _zeros_like(prefix: str, weights: dict[str, Parameter]) -> ParameterTuple:
    return ParameterTuple(
        state_parameter(f"{prefix}.{name}", np.zeros(weight.shape, np.float32))
        for name, weight in weights.items()
    )
