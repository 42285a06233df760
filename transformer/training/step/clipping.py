"""Bringing summed gradients to their true size, and clipping them, with one product a tensor."""

from __future__ import annotations

import typing

from mindspore import Tensor, nn, ops

from transformer.config.schema import ClipKind
from transformer.kernels.basic_ops import total

Gradients = tuple[Tensor, ...]


def squared_norms(*gradients: Tensor) -> Tensor:
    """One number a tensor. An inf or NaN anywhere in a tensor shows in its number."""
    return ops.stack([total(gradient * gradient) for gradient in gradients])


def scaled(gradients: Gradients, factors: Tensor) -> Gradients:
    each = ops.unstack(factors)
    return tuple([gradients[at] * each[at] for at in range(len(gradients))])


class GradientClipper(nn.Cell):
    def __init__(self, kind: str, limit: float) -> None:
        super().__init__()
        if kind not in typing.get_args(ClipKind):
            raise ValueError(f"clip should be one of {typing.get_args(ClipKind)}, not {kind!r}")
        if not limit > 0:
            raise ValueError(f"clip_limit should be positive, not {limit!r}")
        self.kind, self.limit = kind, float(limit)

    def construct(
        self, gradients: Gradients, squares: Tensor, factor: Tensor
    ) -> tuple[Gradients, Tensor]:
        """Clip `gradients * factor`, given their `squared_norms`.

        The result is still to be `scaled`, which a fused optimizer does as it reads it.
        """
        ones = ops.ones_like(squares)
        if self.kind == "value":
            raised = [ops.maximum(one * factor, -self.limit) for one in gradients]
            return tuple([ops.minimum(one, self.limit) for one in raised]), ones
        if self.kind != "none":
            norms = ops.sqrt(squares if self.kind == "norm" else total(squares))
            factor = factor * self.limit / ops.maximum(norms * factor, self.limit)
        return gradients, ones * factor
