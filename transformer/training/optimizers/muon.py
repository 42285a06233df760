"""Muon: orthogonalised Nesterov momentum, for the layers' matrices."""

from __future__ import annotations

from collections import defaultdict

import mindspore as ms
from mindspore import Parameter, Tensor, ops

from transformer.config.schema import MuonConfig
from transformer.kernels import fused
from transformer.kernels.basic import (
    batch_matmul,
    batch_matmul_nt,
    cast,
    reshape,
    row_sums,
    transpose,
)
from transformer.runtime.backend import widest_matmul_dtype
from transformer.training.clipping import Gradients, scaled
from transformer.training.optimizers.rule import UpdateRule

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's quintic


class Muon(UpdateRule):
    """`blocks` is the number of matrices stacked in each weight: Q, K and V are treated apart.

    Steps are scaled to the size of Adam's, so that one rate serves both.
    """

    def __init__(
        self, weights: dict[str, Parameter], config: MuonConfig, kernel: str, blocks: list[int]
    ) -> None:
        super().__init__(weights)
        self.momentum, self.iterations = config.momentum, config.newton_schulz_steps
        self.matmul_dtype, self.is_fused = widest_matmul_dtype(), kernel == "fused"
        self.velocities = self.new_state("velocity")
        if self.is_fused:
            self.step, self.blocks = fused.optimizer_step("MuonStep"), Tensor(blocks, ms.int32)
            self.options = Tensor([self.momentum, self.iterations], ms.float32)
        # Matrices of one shape are orthogonalised together, in a few large batched matmuls.
        groups = defaultdict(list)
        for at, (weight, count) in enumerate(zip(self.weights, blocks)):
            groups[weight.shape[0] // count, weight.shape[1]].append(at)
        self.groups = tuple((shape, tuple(members)) for shape, members in groups.items())

    def construct(
        self, gradients: Gradients, factors: Tensor, rates: Tensor, decays: Tensor, count: Tensor
    ) -> Tensor:
        if self.is_fused:
            tensors = gradients + self.weights + self.velocities
            return self.step(self.options, rates, decays, factors, self.blocks, *tensors)
        gradients, kept = scaled(gradients, factors), ops.unstack(1.0 - rates * decays)
        for shape, members in self.groups:
            directions: tuple[Tensor, ...] = ()
            for at in members:
                velocity = self.velocities[at] * self.momentum + gradients[at]
                ops.assign(self.velocities[at], velocity)
                directions += (velocity * self.momentum + gradients[at],)
            matrices = reshape(ops.concat(directions), (-1, shape[0], shape[1]))
            steps = reshape(self._orthogonalised(matrices), (-1, shape[1]))
            lengths, start = ops.unstack(rates * (0.2 * max(shape) ** 0.5)), 0
            for at in members:
                weight = self.weights[at]
                step = ops.slice(steps, (start, 0), weight.shape) * lengths[at]
                ops.assign(weight, weight * kept[at] - step)
                start += weight.shape[0]
        return count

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
