"""8-bit Lion for weights whose slices do not consist of whole blocks of 64 values."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from mindspore import Parameter, Tensor, nn, ops

from transformer.config.sections.optimizers import LionConfig
from transformer.kernels.basic_ops import reshape
from transformer.model.weight_slices import WeightSlice
from transformer.training.optimizers.lion import BLOCK_SIZE, Lion8Bit, block_count, pad_with_zeros
from transformer.training.optimizers.split.divided_weights import DividedWeight, SliceExchange
from transformer.training.step.clipping import Gradients, apply_factors


def has_whole_blocks(weight: DividedWeight) -> bool:
    """Return True if every slice is a few runs of whole blocks, which `Lion8Bit` can update."""
    width = math.prod(weight.local.whole_shape[1:])
    return weight.local.columns is None and not any(
        row * width % BLOCK_SIZE
        for member in weight.slices
        for row_range in member.row_ranges
        for row in row_range
    )


class SplitLion8Bit(Lion8Bit):
    """Gives each rank an equal share of a weight's blocks, whichever slice of the weight it keeps.

    For one weight at a time, the ranks gather the gradient, compute the direction for their own
    blocks, and gather that direction.
    """

    def __init__(
        self,
        weights: dict[str, Parameter],
        options: LionConfig,
        divided: Mapping[str, DividedWeight],
    ) -> None:
        shares = [_share_of_blocks(divided[name]) for name in weights]
        super().__init__(weights, options, [share.shape[0] for share in shares])
        self._shares = dict(zip(weights, shares))
        self.exchanges = nn.CellList(
            [SliceExchange(divided[name]) for name in weights], auto_prefix=False
        )

    def slice_of_blocks(self, name: str, weight_slice: WeightSlice) -> WeightSlice:
        return self._shares[name]

    def construct(
        self, gradients: Gradients, factors: Tensor, rates: Tensor, decays: Tensor, count: Tensor
    ) -> Tensor:
        gradients = apply_factors(gradients, factors)
        directions: Gradients = ()
        for index in range(len(gradients)):
            exchange = self.exchanges[index]
            group = exchange.collectives
            gradient = ops.depend(gradients[index], directions[-1]) if index else gradients[index]
            flat = reshape(exchange.gather(gradient), (-1,))
            share = self.quantized[index].size
            padded = pad_with_zeros(flat, share * group.size - flat.size)
            blocks = reshape(
                ops.slice(padded, (share * group.position,), (share,)), (-1, BLOCK_SIZE)
            )
            direction = reshape(group.gather(self.direction(index, blocks)), (-1,))
            directions += (exchange.take(ops.slice(direction, (0,), (flat.size,))),)
        return self.step_each(directions, rates, decays, count)

    def step(self, index: int, gradient: Tensor, rate: Tensor, count: Tensor) -> Tensor:
        return gradient * rate  # Here `gradient` is the direction that `construct` has computed.

    def load_momentum(self, index: int) -> Tensor:
        return self.load_blocks(index)


def _share_of_blocks(weight: DividedWeight) -> WeightSlice:
    blocks = block_count(weight.local.whole_shape)
    share = WeightSlice((blocks, BLOCK_SIZE), ((0, blocks),))
    share = share.shard(weight.group.position, weight.group.size)
    return replace(share, is_first_copy=weight.local.is_first_copy)
