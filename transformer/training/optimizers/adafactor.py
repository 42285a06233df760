"""Adafactor (Shazeer and Stern, 2018), in the variant that PyTorch implements."""

from __future__ import annotations

from mindspore import Parameter, Tensor, ops

from transformer.config.sections.optimizers import AdafactorConfig
from transformer.kernels.basic_ops import column_sums, row_sums, total
from transformer.training.optimizers.update_rule import Shape, UpdateRule


class Adafactor(UpdateRule):
    """Estimate the variance of a matrix's gradient from one number for each row and column."""

    def __init__(
        self,
        weights: dict[str, Parameter],
        options: AdafactorConfig,
        whole_shapes: list[Shape] | None = None,
    ) -> None:
        super().__init__(weights, options)
        self.forgetting = options.forgetting
        self.epsilon = options.epsilon
        self.min_weight_rms = options.least_size
        self.clip = options.clip
        shapes = whole_shapes or [weight.shape for weight in self.weights]
        # For a weight that is a vector, `columns` holds all variances and `rows` is not used.
        self.rows = self.new_state_with_shapes(
            "rows", [(shape[0] if len(shape) > 1 else 1, 1) for shape in shapes]
        )
        self.columns = self.new_state_with_shapes("columns", [shape[-1:] for shape in shapes])

    def step(self, index: int, gradient: Tensor, rate: Tensor, count: Tensor) -> Tensor:
        fraction = ops.pow(count, -self.forgetting)
        squares = gradient * gradient
        if gradient.ndim == 1:
            variances = update_mean(self.columns[index], squares, fraction)
        else:
            row_means = row_sums(squares) / gradient.shape[1]
            column_means = column_sums(squares) / gradient.shape[0]
            rows, columns = self.update_factors(index, row_means, column_means, fraction)
            shape = squares.shape
            variances = ops.broadcast_to(rows, shape) * ops.broadcast_to(columns, shape)
        direction = self.normalise(gradient, variances)
        weight_rms = _root_mean_square(self.weights[index])
        return direction * self.step_size(rate, count, weight_rms, _root_mean_square(direction))

    def update_factors(
        self, index: int, row_means: Tensor, column_means: Tensor, fraction: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Update a matrix's state, and return its variances as factors [rows, 1] and [columns]."""
        rows = update_mean(self.rows[index], row_means, fraction)
        columns = update_mean(self.columns[index], column_means, fraction)
        return rows / ops.maximum(total(rows) / rows.size, self.epsilon), columns

    def normalise(self, gradient: Tensor, variances: Tensor) -> Tensor:
        return gradient / ops.sqrt(ops.maximum(variances, self.epsilon**2))

    def step_size(
        self, rate: Tensor, count: Tensor, weight_rms: Tensor, direction_rms: Tensor
    ) -> Tensor:
        """Return the factor by which the normalised gradient is multiplied to give the step."""
        size = ops.minimum(rate, 1.0 / ops.sqrt(count)) * ops.maximum(
            weight_rms, self.min_weight_rms
        )
        return size / ops.maximum(direction_rms / self.clip, 1.0)


def update_mean(mean: Parameter, value: Tensor, fraction: Tensor) -> Tensor:
    """Move `mean` towards `value` by `fraction` of their difference, and return the new mean."""
    new_mean = mean + (value - mean) * fraction
    ops.assign(mean, new_mean)
    return new_mean


def _root_mean_square(values: Tensor) -> Tensor:
    return ops.sqrt(total(values * values) / values.size)
