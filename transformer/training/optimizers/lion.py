"""Lion (Chen et al., 2023), its 8-bit variant, and LLM Foundry's two variants for outliers."""

from __future__ import annotations

import math

import mindspore as ms
from mindspore import Parameter, Tensor, ops

from transformer.config.sections.optimizers import (
    AdaptiveRateLionConfig,
    ClipLionConfig,
    LionConfig,
)
from transformer.kernels.basic_ops import cast, column_sums, reshape
from transformer.training.optimizers.update_rule import UpdateRule
from transformer.training.step.clipping import Gradients, apply_factors, squared_norms

_BLOCK_SIZE = 64  # In the 8-bit variant, this many values share one scale.


class _LionBase(UpdateRule):
    """Compute Lion's step. A subclass implements `load_momentum` and `store_momentum`."""

    def __init__(self, weights: dict[str, Parameter], options: LionConfig) -> None:
        super().__init__(weights, options)
        self.beta1, self.beta2 = options.betas

    def step(self, index: int, gradient: Tensor, rate: Tensor, count: Tensor) -> Tensor:
        momentum = self.load_momentum(index)
        direction = ops.sign(momentum * self.beta1 + gradient * (1 - self.beta1))
        self.store_momentum(index, self.next_momentum(momentum, gradient))
        return direction * rate

    def next_momentum(self, momentum: Tensor, gradient: Tensor) -> Tensor:
        return momentum * self.beta2 + gradient * (1 - self.beta2)


class Lion(_LionBase):
    """This variant of Lion stores its momentum in fp32."""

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

    def __init__(self, weights: dict[str, Parameter], options: LionConfig) -> None:
        super().__init__(weights, options)
        self.quantized = self.new_state(
            "momentum", lambda shape: (_block_count(shape), _BLOCK_SIZE), ms.int8
        )
        self.scales = self.new_state("scale", lambda shape: (_block_count(shape), 1))
        self.reduce_max = ops.ReduceMax(keep_dims=True)

    def load_momentum(self, index: int) -> Tensor:
        quantized = self.quantized[index]  # [blocks, block size]
        weight = self.weights[index]
        values = cast(quantized, ms.float32) * ops.broadcast_to(self.scales[index], quantized.shape)
        return reshape(ops.slice(reshape(values, (-1,)), (0,), (weight.size,)), weight.shape)

    def store_momentum(self, index: int, momentum: Tensor) -> Tensor:
        flat = reshape(momentum, (-1,))
        padding = -momentum.size % _BLOCK_SIZE
        if padding:
            flat = ops.concat((flat, ops.zeros((padding,), ms.float32)))
        blocks = reshape(flat, (-1, _BLOCK_SIZE))
        scales = self.reduce_max(ops.abs(blocks), 1) / 127  # [blocks, 1]
        quantized = ops.round(blocks / ops.broadcast_to(ops.maximum(scales, 1e-30), blocks.shape))
        ops.assign(self.scales[index], scales)
        return ops.assign(self.quantized[index], cast(quantized, ms.int8))


class _OutlierAwareLion(Lion):
    """The base class of the variants that keep a history of norms to detect outliers."""

    def __init__(self, weights: dict[str, Parameter], options: ClipLionConfig) -> None:
        super().__init__(weights, options)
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
        norms = ops.sqrt(squared_norms(*gradients)) * factors
        limits = self.outlier_limits(norms, count)
        factors = ops.select(norms > limits, factors * limits / ops.maximum(norms, 1e-30), factors)
        return self.step_each(apply_factors(gradients, factors), rates, decays, count)


class AdaptiveRateLion(_OutlierAwareLion):
    """This variant of Lion lowers a weight's learning rate after an outlier in its momentum.

    Each outlier multiplies the rate by `lr_penalty`, and expires after `timeout` further updates.
    """

    def __init__(self, weights: dict[str, Parameter], options: AdaptiveRateLionConfig) -> None:
        super().__init__(weights, options)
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
        norms = ops.sqrt(squared_norms(*momenta))
        is_outlier = norms > self.outlier_limits(norms, count)
        outliers = _push_row(self.outliers, cast(is_outlier, ms.float32))
        scales = ops.maximum(ops.exp(column_sums(outliers) * self.log_penalty), self.min_scale)
        return self.step_each(gradients, rates * scales, decays, count)


def _block_count(shape: tuple[int, ...]) -> int:
    """Return the number of blocks that a tensor of `shape` needs."""
    return (math.prod(shape) + _BLOCK_SIZE - 1) // _BLOCK_SIZE


def _push_row(history: Parameter, new_row: Tensor) -> Tensor:
    """Drop the first row of `history`, append `new_row`, and return the new history."""
    kept_rows = ops.slice(history, (1, 0), (history.shape[0] - 1, history.shape[1]))
    new_history = ops.concat((kept_rows, reshape(new_row, (1, -1))))
    ops.assign(history, new_history)
    return new_history
