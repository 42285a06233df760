"""Adafactor (Shazeer and Stern, 2018), in the variant that PyTorch implements."""

from __future__ import annotations

from mindspore import Parameter, Tensor, ops

from transformer.config.sections.optimizers import AdafactorConfig
from transformer.kernels.basic_ops import column_sums, row_sums, total
from transformer.training.optimizers.update_rule import UpdateRule


class Adafactor(UpdateRule):
    """Estimate the variance of a matrix's gradient from one number for each row and column."""

    def __init__(self, weights: dict[str, Parameter], options: AdafactorConfig) -> None:
        super().__init__(weights, options)
        self.forgetting = options.forgetting
        self.epsilon = options.epsilon
        self.min_weight_rms = options.least_size
        self.clip = options.clip
        # For a weight that is a vector, `columns` holds all variances and `rows` is not used.
        self.rows = self.new_state("rows", lambda shape: (shape[0] if len(shape) > 1 else 1, 1))
        self.columns = self.new_state("columns", lambda shape: shape[-1:])

    def step(self, index: int, gradient: Tensor, rate: Tensor, count: Tensor) -> Tensor:
        fraction = ops.pow(count, -self.forgetting)
        squares = gradient * gradient
        if gradient.ndim == 1:
            variances = _update_mean(self.columns[index], squares, fraction)
        else:
            row_means = row_sums(squares) / gradient.shape[1]
            rows = _update_mean(self.rows[index], row_means, fraction)
            column_means = column_sums(squares) / gradient.shape[0]
            columns = _update_mean(self.columns[index], column_means, fraction)
            rows = rows / ops.maximum(total(rows) / rows.size, self.epsilon)
            shape = squares.shape
            variances = ops.broadcast_to(rows, shape) * ops.broadcast_to(columns, shape)
        direction = gradient / ops.sqrt(ops.maximum(variances, self.epsilon**2))
        weight_rms = ops.maximum(_root_mean_square(self.weights[index]), self.min_weight_rms)
        step_size = ops.minimum(rate, 1.0 / ops.sqrt(count)) * weight_rms
        return direction * (step_size / ops.maximum(_root_mean_square(direction) / self.clip, 1.0))


def _update_mean(mean: Parameter, value: Tensor, fraction: Tensor) -> Tensor:
    """Move `mean` towards `value` by `fraction` of their difference, and return the new mean."""
    new_mean = mean + (value - mean) * fraction
    ops.assign(mean, new_mean)
    return new_mean


def _root_mean_square(values: Tensor) -> Tensor:
    return ops.sqrt(total(values * values) / values.size)
