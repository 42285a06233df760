"""Muon: orthogonalised Nesterov momentum, for the layers' matrices."""

from __future__ import annotations

import itertools
from collections import defaultdict

import mindspore as ms
from mindspore import Parameter, Tensor, ops

from transformer.config.sections.optimizers import MuonConfig
from transformer.kernels import cpu_operators
from transformer.kernels.basic_ops import (
    batch_matmul,
    batch_matmul_nt,
    cast,
    reshape,
    row_sums,
    transpose,
)
from transformer.runtime.backend import widest_matmul_dtype
from transformer.training.optimizers.update_rule import UpdateRule
from transformer.training.step.clipping import Gradients, scaled

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's quintic


class Muon(UpdateRule):
    """`blocks` are the rows of the matrices that each weight stacks, such as Q, K and V."""

    def __init__(
        self,
        weights: dict[str, Parameter],
        config: MuonConfig,
        kernel: str,
        blocks: list[tuple[int, ...]],
    ) -> None:
        super().__init__(weights, config)
        self.momentum, self.iterations = config.momentum, config.newton_schulz_steps
        self.matmul_dtype, self.is_fused = widest_matmul_dtype(), kernel == "fused"
        self.velocities = self.new_state("velocity")
        matrices = [
            (at, sum(own[:index]), rows)
            for at, own in enumerate(blocks)
            for index, rows in enumerate(own)
        ]
        if self.is_fused:
            self.operator, self.matrices = (
                cpu_operators.optimizer_step("MuonStep"),
                Tensor(matrices, ms.int32),
            )
            self.options = Tensor([self.momentum, self.iterations], ms.float32)
        # Matrices of one shape are orthogonalised together, in a few large batched matmuls.
        groups: dict[tuple[int, int], list[tuple[int, int, int]]] = defaultdict(list)
        self.places: list[list[tuple[int, int, int]]] = [[] for _ in blocks]  # of steps in groups
        for (at, rows), alike in itertools.groupby(matrices, lambda one: (one[0], one[2])):
            firsts, shape = [first for _, first, _ in alike], (rows, self.weights[at].shape[1])
            start = sum(count for _, _, count in groups[shape])
            groups[shape].append((at, firsts[0], rows * len(firsts)))
            self.places[at].append((list(groups).index(shape), start, rows * len(firsts)))
        self.groups = tuple((shape, tuple(members)) for shape, members in groups.items())

    def construct(
        self, gradients: Gradients, factors: Tensor, rates: Tensor, decays: Tensor, count: Tensor
    ) -> Tensor:
        if self.is_fused:
            tensors = gradients + self.weights + self.velocities
            return self.operator(self.options, rates, decays, factors, self.matrices, *tensors)
        gradients = scaled(gradients, factors)
        directions: Gradients = ()
        for at in range(len(gradients)):
            velocity = self.velocities[at] * self.momentum + gradients[at]
            ops.assign(self.velocities[at], velocity)
            directions += (velocity * self.momentum + gradients[at],)
        steps: Gradients = ()
        for shape, members in self.groups:
            rows = [_some_rows(directions[member[0]], member[1], member[2]) for member in members]
            matrices = self._orthogonalised(reshape(ops.concat(rows), (-1, shape[0], shape[1])))
            steps += (reshape(matrices * (0.2 * max(shape) ** 0.5), (-1, shape[1])),)
        directions = ()
        for places in self.places:
            rows = [_some_rows(steps[place[0]], place[1], place[2]) for place in places]
            directions += (rows[0] if len(rows) == 1 else ops.concat(rows),)
        return self.step_each(directions, rates, decays, count)

    def step(self, at: int, gradient: Tensor, rate: Tensor, count: Tensor) -> Tensor:
        return gradient * rate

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


def _some_rows(matrix: Tensor, first: int, count: int) -> Tensor:
    if count == matrix.shape[0]:
        return matrix
    return ops.slice(matrix, (first, 0), (count, matrix.shape[1]))
