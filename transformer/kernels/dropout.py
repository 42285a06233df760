"""Dropout kernels. By default a mask is a hash, so a resumed run can reproduce it exactly."""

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
    """Gives every token a random int32, its dropout seed, from which its masks are computed.

    A dropout seed depends on the run's seed, the update number, the index of the row within the
    whole update, and the column. `state` is (update, micro-batch index, micro-batch count), where
    the micro-batches of all ranks are counted. Row i of an update is in micro-batch i % count. The
    training cells of this package set `state`. Otherwise, each call counts as a new update.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.salt = Tensor(np.random.RandomState(seed).randint(-(2**31), 2**31, 1).astype(np.int32))
        self.state = Parameter(Tensor([0, 0, 1], ms.int32), name="state", requires_grad=False)
        self.update_increment = Tensor([1, 0, 0], ms.int32)
        self.shift = Tensor([16], ms.int32)
        self.low_bits = Tensor([0xFFFF], ms.int32)
        self.odd_multiplier = Tensor([0x45D9F3B], ms.int32)

    def construct(self, rows: int, source_length: int, target_length: int) -> tuple[Tensor, Tensor]:
        """Return the dropout seeds of the source and of the target, each [rows * length, 1]."""
        update, micro_batch_index, micro_batch_count = ops.split(self.state * 1, 1)
        update_seed = self._mix(self.salt + update)
        row_seed = self._mix(update_seed + _arange(rows) * micro_batch_count + micro_batch_index)
        row_seed = reshape(row_seed, (rows, 1))
        source = self._mix(reshape(row_seed + _arange(source_length), (-1,)))
        target = self._mix(reshape(row_seed + _arange(target_length), (-1,)))
        ops.assign_add(self.state, ops.depend(self.update_increment, row_seed))
        return reshape(source, (-1, 1)), reshape(target, (-1, 1))

    def with_second_pass(self, dropout_seed: Tensor) -> Tensor:
        """Append different seeds for R-Drop's second pass over the same tokens."""
        return ops.concat((dropout_seed, self._mix(dropout_seed + self.odd_multiplier)))

    def _mix(self, x: Tensor) -> Tensor:
        """Hash int32 values one-to-one, so that each output bit depends on every input bit.

        The multiplications overflow on purpose.
        """
        return self._xor_shift(
            self._xor_shift(self._xor_shift(x) * self.odd_multiplier) * self.odd_multiplier
        )

    def _xor_shift(self, x: Tensor) -> Tensor:
        high_bits = ops.bitwise_and(ops.bitwise_right_shift(x, self.shift), self.low_bits)
        return ops.bitwise_xor(x, high_bits)


class NoDropoutSeeds(nn.Cell):
    """Replaces `DropoutSeedGenerator` when no mask is hashed, to keep the hash out of the graph.

    Its seeds are all zero. They only tell the layers that the model is training.
    """

    def construct(self, rows: int, source_length: int, target_length: int) -> tuple[Tensor, Tensor]:
        source = ops.zeros((rows * source_length, 1), ms.int32)
        return source, ops.zeros((rows * target_length, 1), ms.int32)


class _Dropout(nn.Cell):
    """The base class of the dropout kernels. They drop nothing if `dropout_seed` is None."""

    def add_to_residual(self, residual: Tensor, x: Tensor, dropout_seed: Tensor | None) -> Tensor:
        return residual + self.construct(x, dropout_seed)


class HashedDropout(_Dropout):
    """Dropout whose mask comes from multiply-shift hashing.

    Each channel has a fixed random odd number. A value is kept if the int32 product of that number
    and the token's dropout seed reaches a threshold.
    """

    def __init__(self, rate: float, seed: int, site: int) -> None:
        super().__init__()
        self.seed = seed
        self.site = site
        self.lowest_kept = min(round(rate * 2**32) - 2**31, 2**31 - 1)
        self.threshold = Tensor(self.lowest_kept, ms.int32)
        self.scale = 1.0 / (1.0 - rate)

    def construct(self, x: Tensor, dropout_seed: Tensor | None) -> Tensor:
        # `dropout_seed` has the size of `x` on the axes that index tokens, and 1 on the others.
        if dropout_seed is None:
            return x
        hashed = dropout_seed * _hash_multipliers(self.seed, self.site, x.shape, dropout_seed.shape)
        return x * (cast(hashed >= self.threshold, x.dtype) * self.scale)

    def hash_keys(self, columns: int) -> Tensor:
        """Return the multipliers followed by the threshold, from which C++ makes the same masks."""
        return _hash_keys(self.seed, self.site, columns, self.lowest_kept)


class FusedDropout(HashedDropout):
    """The C++ dropout for [N, C]. It makes and applies the masks of `HashedDropout` in one pass."""

    def __init__(self, rate: float, seed: int, site: int) -> None:
        super().__init__(rate, seed, site)
        self.drop_and_add = cpu_operators.drop_and_add()

    def construct(self, x: Tensor, dropout_seed: Tensor | None) -> Tensor:
        if dropout_seed is None:
            return x
        return self.add_to_residual(cpu_operators.ABSENT, x, dropout_seed)

    def add_to_residual(self, residual: Tensor, x: Tensor, dropout_seed: Tensor | None) -> Tensor:
        if dropout_seed is None:
            return residual + x
        return self.drop_and_add(x, residual, dropout_seed, self.hash_keys(x.shape[1]))


class NativeDropout(_Dropout):
    """Dropout from the NPU's random generator. It is faster, but its masks cannot be reproduced."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.dropout = ascend_dropout(p=rate)

    def construct(self, x: Tensor, dropout_seed: Tensor | None) -> Tensor:
        return x if dropout_seed is None else self.dropout(x)


class NoDropout(_Dropout):
    """Returns its input unchanged. It is used where the dropout rate is 0."""

    def construct(self, x: Tensor, dropout_seed: Tensor | None) -> Tensor:
        return x


class DropoutSites:
    """Creates the dropout cells of a model, each with a new site number so that masks differ."""

    def __init__(self, kernel: str, seed: int) -> None:
        self._kernel = kernel
        self._seed = seed
        self._sites = itertools.count()

    def new(self, rate: float, is_fused: bool = False) -> nn.Cell:
        """Return the dropout cell for the next site. A rate of 0 also uses up a site number."""
        site = next(self._sites)
        if not rate:
            return NoDropout()
        if self._kernel == "native":
            return NativeDropout(rate)
        kernel = FusedDropout if is_fused else HashedDropout
        return kernel(rate, self._seed, site)


@ops.constexpr
def _arange(length: int) -> Tensor:
    return Tensor(np.arange(length, dtype=np.int32))


@ops.constexpr
def _hash_multipliers(
    seed: int, site: int, shape: tuple[int, ...], seed_shape: tuple[int, ...]
) -> Tensor:
    """Return an odd number for each element on the axes along which the seed is broadcast."""
    multiplier_shape = [size if seed_size == 1 else 1 for size, seed_size in zip(shape, seed_shape)]
    return Tensor(
        _random_odd_numbers(seed, site, math.prod(multiplier_shape)).reshape(multiplier_shape)
    )


@ops.constexpr
def _hash_keys(seed: int, site: int, columns: int, threshold: int) -> Tensor:
    return Tensor(np.append(_random_odd_numbers(seed, site, columns), np.int32(threshold)))


def _random_odd_numbers(seed: int, site: int, count: int) -> np.ndarray:
    numbers = np.random.RandomState([seed, site]).randint(-(2**31), 2**31, count)
    return (numbers | 1).astype(np.int32)
