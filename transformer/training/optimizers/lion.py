"""Lion (Chen et al., 2023), its 8-bit variant, and LLM Foundry's two variants for outliers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import mindspore as ms
from mindspore import Parameter, Tensor, ops

from transformer.config.sections.optimizers import (
    AdaptiveRateLionConfig,
    ClipLionConfig,
    LionConfig,
)
from transformer.distributed.collectives import unchanged
from transformer.kernels.basic_ops import cast, column_sums, reshape
from transformer.model.weight_slices import WeightSlice
from transformer.training.optimizers.update_rule import UpdateRule
from transformer.training.step.clipping import Gradients, apply_factors, squared_norms

BLOCK_SIZE = 64  # In the 8-bit variant, this many values share one scale.


class _LionBase(UpdateRule):
    """Compute Lion's step. A subclass implements `load_momentum` and `store_momentum`."""

    def __init__(self, weights: dict[str, Parameter], options: LionConfig) -> None:
        super().__init__(weights, options)
        self.beta1, self.beta2 = options.betas

    def step(self, index: int, gradient: Tensor, rate: Tensor, count: Tensor) -> Tensor:
        return self.direction(index, gradient) * rate

    def direction(self, index: int, gradient: Tensor) -> Tensor:
        """Update the momentum of a weight, and return the signs of its step."""
        momentum = self.load_momentum(index)
        direction = ops.sign(momentum * self.beta1 + gradient * (1 - self.beta1))
        self.store_momentum(index, self.next_momentum(momentum, gradient))
        return direction

    def next_momentum(self, momentum: Tensor, gradient: Tensor) -> Tensor:
        return momentum * self.beta2 + gradient * (1 - self.beta2)


class Lion(_LionBase):
    """This variant of Lion stores its momentum in fp32."""

    is_elementwise = True

    def __init__(self, weights: dict[str, Parameter], options: LionConfig) -> None:
        super().__init__(weights, options)
        self.momenta = self.new_state("momentum")

    def load_momentum(self, index: int) -> Tensor:
        return self.momenta[index]

    def store_momentum(self, index: int, momentum: Tensor) -> Tensor:
        return ops.assign(self.momenta[index], momentum)


class Lion8Bit(_LionBase):
    """This variant of Lion stores its momentum in int8, with one fp32 scale for each block.

    The scale of a block is its largest absolute value divided by 127.
    """

    def __init__(
        self,
        weights: dict[str, Parameter],
        options: LionConfig,
        block_counts: list[int] | None = None,
    ) -> None:
        super().__init__(weights, options)
        counts = block_counts or [block_count(weight.shape) for weight in self.weights]
        self.quantized = self.new_state_with_shapes(
            "momentum", [(count, BLOCK_SIZE) for count in counts], ms.int8
        )
        self.scales = self.new_state_with_shapes("scale", [(count, 1) for count in counts])
        self.reduce_max = ops.ReduceMax(keep_dims=True)

    def state_slices(self, slices: Mapping[str, WeightSlice]) -> dict[str, WeightSlice]:
        state = {}
        for name in self.names:
            if name in slices:
                blocks = self.slice_of_blocks(name, slices[name])
                state[f"momentum.{name}"] = blocks
                state[f"scale.{name}"] = replace(blocks, whole_shape=(blocks.whole_shape[0], 1))
        return state

    def slice_of_blocks(self, name: str, weight_slice: WeightSlice) -> WeightSlice:
        """Return this rank's slice of a weight's momentum. Here a slice must have whole blocks."""
        width = math.prod(weight_slice.whole_shape[1:])
        ranges = tuple(
            (start * width // BLOCK_SIZE, stop * width // BLOCK_SIZE)
            for start, stop in weight_slice.row_ranges
        )
        return WeightSlice(
            (block_count(weight_slice.whole_shape), BLOCK_SIZE),
            ranges,
            padding=block_count((weight_slice.padding, width)),
            is_first_copy=weight_slice.is_first_copy,
        )

    def load_blocks(self, index: int) -> Tensor:
        quantized = self.quantized[index]  # [blocks, block size]
        return cast(quantized, ms.float32) * ops.broadcast_to(self.scales[index], quantized.shape)

    def load_momentum(self, index: int) -> Tensor:
        weight = self.weights[index]
        values = self.load_blocks(index)
        return reshape(ops.slice(reshape(values, (-1,)), (0,), (weight.size,)), weight.shape)

    def store_momentum(self, index: int, momentum: Tensor) -> Tensor:
        flat = pad_with_zeros(reshape(momentum, (-1,)), -momentum.size % BLOCK_SIZE)
        blocks = reshape(flat, (-1, BLOCK_SIZE))
        scales = self.reduce_max(ops.abs(blocks), 1) / 127  # [blocks, 1]
        quantized = ops.round(blocks / ops.broadcast_to(ops.maximum(scales, 1e-30), blocks.shape))
        ops.assign(self.scales[index], scales)
        return ops.assign(self.quantized[index], cast(quantized, ms.int8))


class _OutlierAwareLion(Lion):
    """The base class of the variants that keep a history of norms to detect outliers.

    On a split model, `sum_over_slices` turns the squared norms of slices into those of weights.
    """

    def __init__(
        self,
        weights: dict[str, Parameter],
        options: ClipLionConfig,
        sum_over_slices: Callable[[Tensor], Tensor] = unchanged,
    ) -> None:
        super().__init__(weights, options)
        self.sum_over_slices = sum_over_slices
        self.threshold = options.outlier_threshold
        self.delay = options.delay
        self.history = self.new_tensor("norm_history", (2 * self.delay, len(weights)))

    def outlier_limits(self, norms: Tensor, count: Tensor) -> Tensor:
        """Add `norms` to the history, and return the limit above which each norm is an outlier.

        The limit is `threshold` times the mean of the older half of the history. While that half
        is empty, the limit is the norm itself, so that no norm is an outlier.
        """
        history = _push_row(self.history, norms)
        filled_rows = ops.minimum(ops.maximum(count - self.delay, 0.0), float(self.delay))
        mean_norms = column_sums(history[: self.delay]) / ops.maximum(filled_rows, 1.0)
        has_mean = ops.minimum(filled_rows, 1.0)
        return mean_norms * self.threshold * has_mean + norms * (1.0 - has_mean)


class ClipLion(_OutlierAwareLion):
    """This variant of Lion clips the gradient of a weight when its norm is an outlier."""

    def construct(
        self, gradients: Gradients, factors: Tensor, rates: Tensor, decays: Tensor, count: Tensor
    ) -> Tensor:
        norms = ops.sqrt(self.sum_over_slices(squared_norms(*gradients))) * factors
        limits = self.outlier_limits(norms, count)
        factors = ops.select(norms > limits, factors * limits / ops.maximum(norms, 1e-30), factors)
        return self.step_each(apply_factors(gradients, factors), rates, decays, count)


class AdaptiveRateLion(_OutlierAwareLion):
    """This variant of Lion lowers a weight's learning rate after an outlier in its momentum.

    Each outlier multiplies the rate by `lr_penalty`, and expires after `timeout` further updates.
    """

    def __init__(
        self,
        weights: dict[str, Parameter],
        options: AdaptiveRateLionConfig,
        sum_over_slices: Callable[[Tensor], Tensor] = unchanged,
    ) -> None:
        super().__init__(weights, options, sum_over_slices)
        self.log_penalty = math.log(options.lr_penalty)
        self.min_scale = options.min_scale
        self.outliers = self.new_tensor("outliers", (options.timeout + 1, len(weights)))

    def construct(
        self, gradients: Gradients, factors: Tensor, rates: Tensor, decays: Tensor, count: Tensor
    ) -> Tensor:
        gradients = apply_factors(gradients, factors)
        momenta = [
            self.next_momentum(self.momenta[index], gradients[index])
            for index in range(len(gradients))
        ]
        norms = ops.sqrt(self.sum_over_slices(squared_norms(*momenta)))
        is_outlier = norms > self.outlier_limits(norms, count)
        outliers = _push_row(self.outliers, cast(is_outlier, ms.float32))
        scales = ops.maximum(ops.exp(column_sums(outliers) * self.log_penalty), self.min_scale)
        return self.step_each(gradients, rates * scales, decays, count)


def block_count(shape: tuple[int, ...]) -> int:
    """Return the number of blocks that a tensor of `shape` needs."""
    return (math.prod(shape) + BLOCK_SIZE - 1) // BLOCK_SIZE


def pad_with_zeros(vector: Tensor, count: int) -> Tensor:
    """Return `vector`, followed by `count` zeros."""
    return ops.concat((vector, ops.zeros((count,), ms.float32))) if count else vector


def _push_row(history: Parameter, new_row: Tensor) -> Tensor:
    """Drop the first row of `history`, append `new_row`, and return the new history."""
    kept_rows = ops.slice(history, (1, 0), (history.shape[0] - 1, history.shape[1]))
    new_history = ops.concat((kept_rows, reshape(new_row, (1, -1))))
    ops.assign(history, new_history)
    return new_history
