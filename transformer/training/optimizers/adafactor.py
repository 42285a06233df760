"""Adafactor (Shazeer and Stern, 2018), with PyTorch's choices."""

from __future__ import annotations

from mindspore import Parameter, Tensor, ops

from transformer.config.sections.optimizers import AdafactorConfig
from transformer.kernels.basic_ops import column_sums, row_sums, total
from transformer.training.optimizers.update_rule import UpdateRule


class Adafactor(UpdateRule):
    def __init__(self, weights: dict[str, Parameter], options: AdafactorConfig) -> None:
        super().__init__(weights, options)
        self.forgetting, self.epsilon = options.forgetting, options.epsilon
        self.least_size, self.clip = options.least_size, options.clip
        # A vector has all its squares in `columns`, and no use for `rows`.
        self.rows = self.new_state("rows", lambda shape: (shape[0] if shape[1:] else 1, 1))
        self.columns = self.new_state("columns", lambda shape: shape[-1:])

    def step(self, at: int, gradient: Tensor, rate: Tensor, count: Tensor) -> Tensor:
        share, squares = ops.pow(count, -self.forgetting), gradient * gradient
        if gradient.ndim == 1:
            variances = _moved(self.columns[at], squares, share)
        else:
            rows = _moved(self.rows[at], row_sums(squares) / gradient.shape[1], share)
            columns = _moved(self.columns[at], column_sums(squares) / gradient.shape[0], share)
            rows = rows / ops.maximum(total(rows) / rows.size, self.epsilon)
            variances = ops.broadcast_to(rows, squares.shape) * ops.broadcast_to(
                columns, squares.shape
            )
        direction = gradient / ops.sqrt(ops.maximum(variances, self.epsilon**2))
        size = ops.maximum(_root_mean_square(self.weights[at]), self.least_size)
        length = ops.minimum(rate, 1.0 / ops.sqrt(count)) * size
        return direction * (length / ops.maximum(_root_mean_square(direction) / self.clip, 1.0))


def _moved(mean: Parameter, towards: Tensor, share: Tensor) -> Tensor:
    moved = mean + (towards - mean) * share
    ops.assign(mean, moved)
    return moved


def _root_mean_square(values: Tensor) -> Tensor:
    return ops.sqrt(total(values * values) / values.size)
