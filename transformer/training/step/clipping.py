"""Unscale and clip gradients, with only one multiplication for each tensor."""

from __future__ import annotations

import typing

from mindspore import Tensor, nn, ops

from transformer.config.schema import ClipKind
from transformer.kernels.basic_ops import total
from transformer.runtime.graph_ops import graph_ops

Gradients = tuple[Tensor, ...]


def squared_norms(*gradients: Tensor) -> Tensor:
    """Return a vector with the squared L2 norm of each gradient.

    If a gradient contains an inf or a NaN, its entry is not finite.
    """
    return ops.stack([total(gradient * gradient) for gradient in gradients])


def apply_factors(gradients: Gradients, factors: Tensor) -> Gradients:
    """Multiply each gradient by its entry in the vector `factors`."""
    scalars = ops.unstack(factors)
    return tuple([gradients[index] * scalars[index] for index in range(len(gradients))])


class GradientClipper(nn.Cell):
    """Clip gradients by the norm of each tensor, by the global norm, or by value."""

    def __init__(self, kind: str, limit: float) -> None:
        super().__init__()
        if kind not in typing.get_args(ClipKind):
            raise ValueError(f"clip should be one of {typing.get_args(ClipKind)}, not {kind!r}")
        if not limit > 0:
            raise ValueError(f"clip_limit should be positive, not {limit!r}")
        self.kind = kind
        self.graph_ops = graph_ops()
        self.limit = float(limit)

    def construct(
        self, gradients: Gradients, squares: Tensor, factor: Tensor
    ) -> tuple[Gradients, Tensor]:
        """Clip `gradients * factor`. `squares` is the result of `squared_norms(*gradients)`.

        Return gradients and a vector of factors, whose products are the clipped gradients. The
        multiplication is left to the caller, because a fused optimizer does it while it reads the
        gradients.
        """
        ones = ops.ones_like(squares)
        if self.kind == "value":
            floored = [ops.maximum(gradient * factor, -self.limit) for gradient in gradients]
            return tuple([ops.minimum(gradient, self.limit) for gradient in floored]), ones
        if self.kind != "none":
            norms = ops.sqrt(squares if self.kind == "norm" else self.graph_ops.sum(squares))
            factor = factor * self.limit / ops.maximum(norms * factor, self.limit)
        return gradients, ones * factor
