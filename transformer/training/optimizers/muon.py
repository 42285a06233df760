"""Muon updates the matrices of the layers with orthogonalised Nesterov momentum."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import Any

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
from transformer.training.step.clipping import Gradients, apply_factors

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # These are Keller Jordan's quintic coefficients.

# A row range is the index of a matrix in a sequence, the first row, and the number of rows.
RowRange = tuple[int, int, int]


class Muon(UpdateRule):
    """Orthogonalise the momentum of each matrix, and use the result as the direction of the step.

    A weight may stack several matrices, such as Q, K and V, and each of them is orthogonalised
    separately. For each weight, `block_rows` gives the row counts of the stacked matrices.
    """

    def __init__(
        self,
        weights: dict[str, Parameter],
        config: MuonConfig,
        kernel: str,
        block_rows: list[tuple[int, ...]],
    ) -> None:
        super().__init__(weights, config)
        self.momentum = config.momentum
        self.iterations = config.newton_schulz_steps
        self.matmul_dtype = widest_matmul_dtype()
        self.is_fused = kernel == "fused"
        self.velocities = self.new_state("velocity")
        blocks = [
            (weight_index, sum(row_counts[:block_index]), row_count)
            for weight_index, row_counts in enumerate(block_rows)
            for block_index, row_count in enumerate(row_counts)
        ]
        if self.is_fused:
            self.operator = cpu_operators.optimizer_step("MuonStep")
            self.blocks = Tensor(blocks, ms.int32)
            self.options = Tensor([self.momentum, self.iterations], ms.float32)
        self._group_by_shape(blocks)

    def _group_by_shape(self, blocks: list[RowRange]) -> None:
        """Group the blocks by shape, so that a few large batched matmuls can orthogonalise them.

        `self.groups` lists each shape with the row ranges of the weights that have blocks of that
        shape. `self.result_ranges` lists, for each weight, its row ranges in the groups' results.
        """
        groups: dict[tuple[int, int], list[RowRange]] = defaultdict(list)
        self.result_ranges: list[list[RowRange]] = [[] for _ in self.weights]
        # Neighbouring blocks of one weight that have the same shape become a single range.
        runs = itertools.groupby(blocks, lambda block: (block[0], block[2]))
        for (weight_index, rows_per_block), neighbours in runs:
            first_rows = [first_row for _, first_row, _ in neighbours]
            row_count = rows_per_block * len(first_rows)
            shape = (rows_per_block, self.weights[weight_index].shape[1])
            first_row_in_group = sum(count for _, _, count in groups[shape])
            groups[shape].append((weight_index, first_rows[0], row_count))
            group_index = list(groups).index(shape)
            self.result_ranges[weight_index].append((group_index, first_row_in_group, row_count))
        self.groups = tuple((shape, tuple(row_ranges)) for shape, row_ranges in groups.items())

    def construct(
        self, gradients: Gradients, factors: Tensor, rates: Tensor, decays: Tensor, count: Tensor
    ) -> Tensor:
        if self.is_fused:
            tensors = gradients + self.weights + self.velocities
            return self.operator(self.options, rates, decays, factors, self.blocks, *tensors)
        gradients = apply_factors(gradients, factors)
        momenta: Gradients = ()
        for index in range(len(gradients)):
            velocity = self.velocities[index] * self.momentum + gradients[index]
            ops.assign(self.velocities[index], velocity)
            momenta += (velocity * self.momentum + gradients[index],)
        group_results: Gradients = ()
        for shape, row_ranges in self.groups:
            parts = [_slice_rows(momenta, row_range) for row_range in row_ranges]
            matrices = reshape(ops.concat(parts), (-1, shape[0], shape[1]))
            matrices = orthogonalise(matrices, self.iterations, self.matmul_dtype)
            group_results += (reshape(matrices * adam_scale(shape), (-1, shape[1])),)
        directions: Gradients = ()
        for weight_ranges in self.result_ranges:
            parts = [_slice_rows(group_results, row_range) for row_range in weight_ranges]
            directions += (parts[0] if len(parts) == 1 else ops.concat(parts),)
        return self.step_each(directions, rates, decays, count)

    def step(self, index: int, gradient: Tensor, rate: Tensor, count: Tensor) -> Tensor:
        # Here `gradient` is the orthogonalised direction that `construct` has computed.
        return gradient * rate


def orthogonalise(x: Tensor, iterations: int, matmul_dtype: Any) -> Tensor:
    """Push the singular values of each matrix in `x`, [count, rows, columns], towards 1."""
    is_tall = x.shape[1] > x.shape[2]
    if is_tall:  # The transpose of a tall matrix has the smaller Gram matrix.
        x = transpose(x, (0, 2, 1))
    flat = reshape(x, (x.shape[0], -1))
    flat = flat * (1.0 / ops.maximum(ops.sqrt(row_sums(flat * flat)), 1e-7))
    x = cast(reshape(flat, x.shape), matmul_dtype)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(iterations):
        gram = batch_matmul_nt(x, x)
        x = x * linear + batch_matmul(gram * cubic + batch_matmul(gram, gram) * quintic, x)
    x = cast(x, ms.float32)
    return transpose(x, (0, 2, 1)) if is_tall else x


@ops.constexpr
def adam_scale(shape: tuple[int, int]) -> float:
    """Return the factor for an orthogonalised matrix with which Adam's learning rate suits it."""
    return float(0.2 * max(shape) ** 0.5)


def _slice_rows(matrices: tuple[Tensor, ...], row_range: RowRange) -> Tensor:
    """Return the rows that `row_range` selects from one of `matrices`."""
    index, first_row, row_count = row_range
    matrix = matrices[index]
    if row_count == matrix.shape[0]:
        return matrix
    return ops.slice(matrix, (first_row, 0), (row_count, matrix.shape[1]))
