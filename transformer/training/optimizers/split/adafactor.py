"""Adafactor for weights that the ranks divide."""

from __future__ import annotations

import math
from collections.abc import Mapping

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from transformer.config.sections.optimizers import AdafactorConfig
from transformer.distributed.all_reduce import AllReduceSum
from transformer.kernels.basic_ops import column_sums, reshape, row_sums
from transformer.model.weight_slices import WeightSlice
from transformer.training.optimizers.adafactor import Adafactor, update_mean
from transformer.training.optimizers.split.divided_weights import (
    DividedWeight,
    RowSelection,
    SumOverSlices,
    row_numbers,
)
from transformer.training.step.clipping import Gradients, apply_factors, squared_norms


class SplitAdafactor(Adafactor):
    """Computes the step of `Adafactor` with two all-reduces for all weights together.

    The first sums the squared gradients along each axis of each weight, and the second sums the
    squares of the directions and of the weights. The state is small, so every rank keeps all of it.
    """

    def __init__(
        self,
        weights: dict[str, Parameter],
        options: AdafactorConfig,
        divided: Mapping[str, DividedWeight],
    ) -> None:
        slices = [divided[name].local for name in weights]
        super().__init__(weights, options, [entry.whole_shape for entry in slices])
        self.shapes = tuple(entry.whole_shape for entry in slices)
        self.sizes = Tensor([math.prod(shape) for shape in self.shapes], ms.float32)
        self.first_columns = tuple(entry.columns[0] if entry.columns else 0 for entry in slices)
        # The gradient of a padding row is zero, so that row may use the variance of any other.
        self.local_rows = nn.CellList(
            [RowSelection(np.maximum(row_numbers(entry), 0)) for entry in slices], auto_prefix=False
        )
        self.to_whole_axes = RowSelection(_places_in_local_sums(slices))
        self.sum_over_job = AllReduceSum()
        self.sum_over_slices = SumOverSlices(slices * 2)

    def state_slices(self, slices: Mapping[str, WeightSlice]) -> dict[str, WeightSlice]:
        return {}

    def construct(
        self, gradients: Gradients, factors: Tensor, rates: Tensor, decays: Tensor, count: Tensor
    ) -> Tensor:
        gradients = apply_factors(gradients, factors)
        directions = self._directions(gradients, ops.pow(count, -self.forgetting))
        squares = self.sum_over_slices(squared_norms(*(directions + self.weights)))
        size = len(directions)
        direction_rms = ops.sqrt(self._graph_ops.narrow(squares, 0, size) / self.sizes)
        weight_rms = ops.sqrt(self._graph_ops.narrow(squares, size, size) / self.sizes)
        step_sizes = self.step_size(rates, count, weight_rms, direction_rms)
        return self.step_each(apply_factors(directions, step_sizes), rates, decays, count)

    def step(self, index: int, gradient: Tensor, rate: Tensor, count: Tensor) -> Tensor:
        return gradient  # `construct` has already computed the whole step.

    def _directions(self, gradients: Gradients, fraction: Tensor) -> Gradients:
        """Update the state, and return each gradient divided by its estimated RMS."""
        sums = self._sums_of_squares(gradients)
        directions: Gradients = ()
        start = 0
        for index, shape in enumerate(self.shapes):
            gradient = gradients[index]
            by_row = self._graph_ops.narrow(sums, start, shape[0])
            start += shape[0]
            if len(shape) == 1:
                variances = self.local_rows[index](
                    update_mean(self.columns[index], by_row, fraction)
                )
            else:
                by_column = self._graph_ops.narrow(sums, start, shape[1])
                start += shape[1]
                rows, columns = self.update_factors(
                    index, reshape(by_row, (-1, 1)) / shape[1], by_column / shape[0], fraction
                )
                rows = ops.broadcast_to(self.local_rows[index](rows), gradient.shape)
                columns = ops.slice(columns, (self.first_columns[index],), gradient.shape[1:])
                variances = rows * ops.broadcast_to(columns, gradient.shape)
            directions += (self.normalise(gradient, variances),)
        return directions

    def _sums_of_squares(self, gradients: Gradients) -> Tensor:
        """Return one vector with the sums for each row and each column of each whole gradient."""
        sums: Gradients = ()
        for gradient in gradients:
            squares = gradient * gradient
            if gradient.ndim == 1:
                sums += (squares,)
            else:
                sums += (reshape(row_sums(squares), (-1,)), column_sums(squares))
        return self.sum_over_job(self.to_whole_axes(ops.concat(sums)))


def _places_in_local_sums(slices: list[WeightSlice]) -> np.ndarray:
    """For each row and column of each whole weight, return its place among this rank's sums.

    The place is -1 if this rank adds nothing to that row or column.
    """
    places = []
    start = 0
    for entry in slices:
        axes = [row_numbers(entry)]
        if len(entry.whole_shape) > 1:
            axes.append(np.arange(*(entry.columns or (0, entry.whole_shape[1]))))
        for numbers, length in zip(axes, entry.whole_shape):
            axis_places = np.full(length, -1)
            if entry.is_first_copy:
                real = np.flatnonzero(numbers >= 0)
                axis_places[numbers[real]] = start + real
            places.append(axis_places)
            start += len(numbers)
    return np.concatenate(places)
