"""Lion (Chen et al., 2023), in 8 bits too, and LLM Foundry's two forms that damp outliers."""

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
from transformer.training.step.clipping import Gradients, scaled, squared_norms

_BLOCK = 64  # values that share a scale


class _Lion(UpdateRule):
    def __init__(self, weights: dict[str, Parameter], options: LionConfig) -> None:
        super().__init__(weights, options)
        self.beta1, self.beta2 = options.betas

    def step(self, at: int, gradient: Tensor, rate: Tensor, count: Tensor) -> Tensor:
        momentum = self.momentum(at)
        direction = ops.sign(momentum * self.beta1 + gradient * (1 - self.beta1))
        self.keep(at, self.next_momentum(momentum, gradient))
        return direction * rate

    def next_momentum(self, momentum: Tensor, gradient: Tensor) -> Tensor:
        return momentum * self.beta2 + gradient * (1 - self.beta2)


class Lion(_Lion):
    def __init__(self, weights: dict[str, Parameter], options: LionConfig) -> None:
        super().__init__(weights, options)
        self.momenta = self.new_state("momentum")

    def momentum(self, at: int) -> Tensor:
        return self.momenta[at]

    def keep(self, at: int, momentum: Tensor) -> Tensor:
        return ops.assign(self.momenta[at], momentum)


class Lion8Bit(_Lion):
    """A value is stored as its share of its block's largest, rounded to 127ths."""

    def __init__(self, weights: dict[str, Parameter], options: LionConfig) -> None:
        super().__init__(weights, options)
        self.codes = self.new_state("momentum", lambda shape: (_blocks(shape), _BLOCK), ms.int8)
        self.scales = self.new_state("scale", lambda shape: (_blocks(shape), 1))
        self.largest = ops.ReduceMax(keep_dims=True)

    def momentum(self, at: int) -> Tensor:
        codes, weight = self.codes[at], self.weights[at]
        values = cast(codes, ms.float32) * ops.broadcast_to(self.scales[at], codes.shape)
        return reshape(ops.slice(reshape(values, (-1,)), (0,), (weight.size,)), weight.shape)

    def keep(self, at: int, momentum: Tensor) -> Tensor:
        flat, missing = reshape(momentum, (-1,)), -momentum.size % _BLOCK
        if missing:
            flat = ops.concat((flat, ops.zeros((missing,), ms.float32)))
        blocks = reshape(flat, (-1, _BLOCK))
        scales = self.largest(ops.abs(blocks), 1) / 127
        codes = ops.round(blocks / ops.broadcast_to(ops.maximum(scales, 1e-30), blocks.shape))
        ops.assign(self.scales[at], scales)
        return ops.assign(self.codes[at], cast(codes, ms.int8))


class _WatchfulLion(Lion):
    def __init__(self, weights: dict[str, Parameter], options: ClipLionConfig) -> None:
        super().__init__(weights, options)
        self.threshold, self.delay = options.outlier_threshold, options.delay
        self.history = self.new_tensor("norm_history", (2 * self.delay, len(weights)))

    def limits(self, norms: Tensor, count: Tensor) -> Tensor:
        """Notes this update's norms, and gives those beyond which they are outliers."""
        history = _shifted_in(self.history, norms)
        known = ops.minimum(ops.maximum(count - self.delay, 0.0), float(self.delay))
        usual = column_sums(history[: self.delay]) / ops.maximum(known, 1.0)
        has_usual = ops.minimum(known, 1.0)
        return usual * self.threshold * has_usual + norms * (1.0 - has_usual)


class ClipLion(_WatchfulLion):
    def construct(
        self, gradients: Gradients, factors: Tensor, rates: Tensor, decays: Tensor, count: Tensor
    ) -> Tensor:
        norms = ops.sqrt(squared_norms(*gradients)) * factors
        limits = self.limits(norms, count)
        factors = ops.select(norms > limits, factors * limits / ops.maximum(norms, 1e-30), factors)
        return self.step_each(scaled(gradients, factors), rates, decays, count)


class AdaptiveRateLion(_WatchfulLion):
    def __init__(self, weights: dict[str, Parameter], options: AdaptiveRateLionConfig) -> None:
        super().__init__(weights, options)
        self.log_penalty, self.min_scale = math.log(options.lr_penalty), options.min_scale
        self.outliers = self.new_tensor("outliers", (options.timeout + 1, len(weights)))

    def construct(
        self, gradients: Gradients, factors: Tensor, rates: Tensor, decays: Tensor, count: Tensor
    ) -> Tensor:
        gradients = scaled(gradients, factors)
        momenta = [
            self.next_momentum(self.momenta[at], gradients[at]) for at in range(len(gradients))
        ]
        norms = ops.sqrt(squared_norms(*momenta))
        outliers = _shifted_in(self.outliers, cast(norms > self.limits(norms, count), ms.float32))
        scales = ops.maximum(ops.exp(column_sums(outliers) * self.log_penalty), self.min_scale)
        return self.step_each(gradients, rates * scales, decays, count)


def _blocks(shape: tuple[int, ...]) -> int:
    return -(-math.prod(shape) // _BLOCK)


def _shifted_in(history: Parameter, newest: Tensor) -> Tensor:
    older = ops.slice(history, (1, 0), (history.shape[0] - 1, history.shape[1]))
    shifted = ops.concat((older, reshape(newest, (1, -1))))
    ops.assign(history, shifted)
    return shifted
