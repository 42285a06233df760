"""Dropout that replays: each mask is a hash of where and when it is used."""

from __future__ import annotations

import itertools
import math

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, mint, nn, ops

from transformer.kernels import cpu_operators
from transformer.kernels.basic_ops import cast, reshape

ascend_dropout = mint.nn.Dropout


class DropoutSeedGenerator(nn.Cell):
    """Gives every token one random int32, its noise, from which all its masks follow.

    The noise depends on the seed, the update, the row's index in the whole update and the column.
    `state` is (update, hand, hands): rows are dealt to `hands` micro-batches like cards, and this
    one is number `hand`. Our training cells set it; under any other, it counts calls.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.salt = Tensor(np.random.RandomState(seed).randint(-(2**31), 2**31, 1).astype(np.int32))
        self.state = Parameter(Tensor([0, 0, 1], ms.int32), name="state", requires_grad=False)
        self.one_update = Tensor([1, 0, 0], ms.int32)
        self.shift = Tensor([16], ms.int32)
        self.low_bits = Tensor([0xFFFF], ms.int32)
        self.odd = Tensor([0x45D9F3B], ms.int32)

    def construct(self, rows: int, source_length: int, target_length: int) -> tuple[Tensor, Tensor]:
        """The noise of the source and of the target, each [rows * length, 1]."""
        update, hand, hands = ops.split(self.state * 1, 1)
        row_seed = self._mix(self._mix(self.salt + update) + _count(rows) * hands + hand)
        row_seed = reshape(row_seed, (rows, 1))
        source = self._mix(reshape(row_seed + _count(source_length), (-1,)))
        target = self._mix(reshape(row_seed + _count(target_length), (-1,)))
        ops.assign_add(self.state, ops.depend(self.one_update, row_seed))
        return reshape(source, (-1, 1)), reshape(target, (-1, 1))

    def with_second_pass(self, dropout_seed: Tensor) -> Tensor:
        return ops.concat((dropout_seed, self._mix(dropout_seed + self.odd)))

    def _mix(self, x: Tensor) -> Tensor:
        """A bijection of int32 in which every bit depends on every other; products wrap."""
        return self._fold(self._fold(self._fold(x) * self.odd) * self.odd)

    def _fold(self, x: Tensor) -> Tensor:
        high_bits = ops.bitwise_and(ops.bitwise_right_shift(x, self.shift), self.low_bits)
        return ops.bitwise_xor(x, high_bits)


class NoDropoutSeeds(nn.Cell):
    """Where no mask is hashed, noise only says "in training", and no hash enters the graph."""

    def construct(self, rows: int, source_length: int, target_length: int) -> tuple[Tensor, Tensor]:
        source = ops.zeros((rows * source_length, 1), ms.int32)
        return source, ops.zeros((rows * target_length, 1), ms.int32)


class _Dropout(nn.Cell):
    def add_to_residual(self, residual: Tensor, x: Tensor, dropout_seed: Tensor | None) -> Tensor:
        return residual + self.construct(x, dropout_seed)


class HashedDropout(_Dropout):
    """Multiply-shift hashing: the top bits of a token's noise times a fixed odd number."""

    def __init__(self, rate: float, seed: int, site: int) -> None:
        super().__init__()
        self.seed, self.site = seed, site
        self.lowest_kept = min(round(rate * 2**32) - 2**31, 2**31 - 1)
        self.threshold = Tensor(self.lowest_kept, ms.int32)
        self.scale = 1.0 / (1.0 - rate)

    def construct(self, x: Tensor, dropout_seed: Tensor | None) -> Tensor:
        # noise has the shape of x, with 1 on the axes that are not the token's
        if dropout_seed is None:
            return x
        hashed = dropout_seed * _odd_numbers(self.seed, self.site, x.shape, dropout_seed.shape)
        return x * (cast(hashed >= self.threshold, x.dtype) * self.scale)

    def keys(self, columns: int) -> Tensor:
        """What a fused operator makes these masks from."""
        return _keys(self.seed, self.site, columns, self.lowest_kept)


class FusedDropout(HashedDropout):
    """The same masks for [N, C], made and applied in one pass."""

    def __init__(self, rate: float, seed: int, site: int) -> None:
        super().__init__(rate, seed, site)
        self.drop_and_add = cpu_operators.drop_and_add()

    def construct(self, x: Tensor, dropout_seed: Tensor | None) -> Tensor:
        return (
            x
            if dropout_seed is None
            else self.add_to_residual(cpu_operators.ABSENT, x, dropout_seed)
        )

    def add_to_residual(self, residual: Tensor, x: Tensor, dropout_seed: Tensor | None) -> Tensor:
        if dropout_seed is None:
            return residual + x
        return self.drop_and_add(x, residual, dropout_seed, self.keys(x.shape[1]))


class NativeDropout(_Dropout):
    """The NPU's own generator: faster there, but its masks cannot be replayed."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.dropout = ascend_dropout(p=rate)

    def construct(self, x: Tensor, dropout_seed: Tensor | None) -> Tensor:
        return x if dropout_seed is None else self.dropout(x)


class NoDropout(_Dropout):
    def construct(self, x: Tensor, dropout_seed: Tensor | None) -> Tensor:
        return x


class DropoutSites:
    """Hands out a separate dropout for each place that needs one, so that no two share a mask."""

    def __init__(self, kernel: str, seed: int) -> None:
        self._kernel, self._seed = kernel, seed
        self._sites = itertools.count()

    def new(self, rate: float, is_fused: bool = False) -> nn.Cell:
        site = next(self._sites)
        if not rate:
            return NoDropout()
        if self._kernel == "native":
            return NativeDropout(rate)
        return (FusedDropout if is_fused else HashedDropout)(rate, self._seed, site)


@ops.constexpr
def _count(length: int) -> Tensor:
    return Tensor(np.arange(length, dtype=np.int32))


@ops.constexpr
def _odd_numbers(
    seed: int, site: int, shape: tuple[int, ...], noise_shape: tuple[int, ...]
) -> Tensor:
    own_axes = [size if of_noise == 1 else 1 for size, of_noise in zip(shape, noise_shape)]
    return Tensor(_draw(seed, site, math.prod(own_axes)).reshape(own_axes))


@ops.constexpr
def _keys(seed: int, site: int, columns: int, threshold: int) -> Tensor:
    return Tensor(np.append(_draw(seed, site, columns), np.int32(threshold)))


def _draw(seed: int, site: int, count: int) -> np.ndarray:
    numbers = np.random.RandomState([seed, site]).randint(-(2**31), 2**31, count)
    return (numbers | 1).astype(np.int32)
