"""Dropout kernels. By default, masks are computed by hashing, so a resumed run reproduces them."""

from __future__ import annotations

import itertools
import math
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, mint, nn, ops

from transformer.kernels import cpu_operators
from transformer.kernels.basic_ops import cast, matmul, reshape, zeros_like

ascend_dropout = mint.nn.Dropout

BITS_PER_BYTE = 8
_BITS_PER_PACKED_ROW = 128  # This gives the 16 output columns that an NPU's matmul works best on.

# A place in the model where dropout is applied: its number, then the index and the count of the
# parts into which tensor parallelism cuts its channels. A part gets the masks of the whole model.
Site = tuple[int, int, int]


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
        update, micro_batch_index, micro_batch_count = self._read_state()
        update_seed = self._mix(self.salt + update)
        row_seed = self._mix(update_seed + _arange(rows) * micro_batch_count + micro_batch_index)
        row_seed = reshape(row_seed, (rows, 1))
        source = self._mix(reshape(row_seed + _arange(source_length), (-1,)))
        target = self._mix(reshape(row_seed + _arange(target_length), (-1,)))
        self._advance_state(ops.depend(self.update_increment, row_seed))
        return reshape(source, (-1, 1)), reshape(target, (-1, 1))

    def with_second_pass(self, dropout_seed: Tensor) -> Tensor:
        """Append different seeds for R-Drop's second pass over the same tokens."""
        return ops.concat((dropout_seed, self._mix(dropout_seed + self.odd_multiplier)))

    def _read_state(self) -> Any:
        return ops.split(self.state * 1, 1)

    def _advance_state(self, increment: Tensor) -> None:
        ops.assign_add(self.state, increment)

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


class AclnnSeedGenerator(DropoutSeedGenerator):
    """Computes the seeds of `DropoutSeedGenerator` with aclnn operators that run on the AI Core."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.high_bits = Tensor([-(2**16)], ms.int32)
        self.divisor = Tensor([2**16], ms.int32)
        self.bitwise_and = ops.auto_generate.BitwiseAndTensor()
        self.bitwise_xor = ops.auto_generate.BitwiseXorTensor()
        self.floor_divide = ops.FloorDiv()
        self.ones = Tensor([1, 1, 1], ms.int32)
        self.add_in_place = ops.auto_generate.InplaceAddExt()

    def _read_state(self) -> Any:
        # A split of int32 values would run on the AI CPU, so these are views of a copy.
        state = self.state * self.ones
        return [mint.narrow(state, 0, index, 1) for index in range(3)]

    def _advance_state(self, increment: Tensor) -> None:
        self.add_in_place(self.state, increment)

    def _xor_shift(self, x: Tensor) -> Tensor:
        # A shift would run on the AI CPU, so this divides. With the low bits cleared first, the
        # quotient is exact even if the kernel divides in fp32.
        shifted = self.floor_divide(self.bitwise_and(x, self.high_bits), self.divisor)
        return self.bitwise_xor(x, self.bitwise_and(shifted, self.low_bits))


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
        """Apply dropout to `x`, which may be in half precision, and add the fp32 `residual`."""
        return residual + self.construct(cast(x, ms.float32), dropout_seed)


class HashedDropout(_Dropout):
    """Dropout whose mask comes from multiply-shift hashing.

    Each channel has a fixed random odd number. A value is kept if the int32 product of that number
    and the token's dropout seed reaches a threshold.
    """

    def __init__(self, rate: float, seed: int, site: Site) -> None:
        super().__init__()
        self.seed = seed
        self.site = site
        self.keep_rate = 1.0 - rate
        self.lowest_kept = min(round(rate * 2**32) - 2**31, 2**31 - 1)
        self.threshold = Tensor(self.lowest_kept, ms.int32)
        self.scale = 1.0 / (1.0 - rate)

    def construct(self, x: Tensor, dropout_seed: Tensor | None) -> Tensor:
        if dropout_seed is None:
            return x
        return x * (cast(self.is_kept(x.shape, dropout_seed), x.dtype) * self.scale)

    def is_kept(self, shape: tuple[int, ...], dropout_seed: Tensor) -> Tensor:
        """Return the boolean mask for a tensor of this shape.

        `dropout_seed` has the same size on the axes that index tokens, and 1 on the others.
        """
        multipliers = _hash_multipliers(self.seed, self.site, shape, dropout_seed.shape)
        return dropout_seed * multipliers >= self.threshold

    def hash_keys(self, columns: int) -> Tensor:
        """Return the multipliers followed by the threshold, which the C++ dropout needs."""
        return _hash_keys(self.seed, self.site, columns, self.lowest_kept)


class FusedDropout(HashedDropout):
    """The C++ dropout for [N, C]. It makes and applies the masks of `HashedDropout` in one pass."""

    def __init__(self, rate: float, seed: int, site: Site) -> None:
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


class AclnnDropout(HashedDropout):
    """Applies the masks of `HashedDropout` on an NPU, in four calls forward and two backward."""

    def __init__(self, rate: float, seed: int, site: Site) -> None:
        super().__init__(rate, seed, site)
        self.masked_add = _MaskedAdd(self.scale)
        self.layer_sites: tuple[Site, ...] = (site,)
        self.index_in_layer = 0

    def construct(self, x: Tensor, dropout_seed: Tensor | None) -> Tensor:
        if dropout_seed is None:
            return x
        return self.masked_add(_zero(x.dtype), x, self._byte_mask(x.shape, dropout_seed))

    def add_to_residual(self, residual: Tensor, x: Tensor, dropout_seed: Tensor | None) -> Tensor:
        if dropout_seed is None:
            return residual + cast(x, ms.float32)
        # Each site of a layer computes the masks of all of them. The compiler merges these equal
        # expressions, so their three launches run once for a layer and not once for each site.
        multipliers = _stacked_multipliers(self.seed, self.layer_sites, x.shape[1])  # [sites, 1, C]
        masks = cast(dropout_seed * multipliers >= _int32(self.lowest_kept), ms.uint8)
        mask = ops.stop_gradient(mint.select(masks, 0, self.index_in_layer))
        return self.masked_add(cast(residual, ms.float32), x, mask)

    def bit_mask(self, shape: tuple[int, ...], dropout_seed: Tensor) -> Tensor:
        """Return the mask as uint8 with one bit for each value, as flash attention takes it.

        A set bit keeps its value, and the first value has the lowest bit of its byte. The last size
        in `shape` must be a multiple of 8.
        """
        place_values = _place_values(shape)
        bits = cast(self.is_kept(shape, dropout_seed), ms.float16)
        packed = matmul(reshape(bits, (-1, place_values.shape[0])), place_values)
        return ops.stop_gradient(reshape(cast(packed, ms.uint8), shape[:-1] + (-1,)))

    def _byte_mask(self, shape: tuple[int, ...], dropout_seed: Tensor) -> Tensor:
        # CANN's addcmul refuses a boolean operand.
        return ops.stop_gradient(cast(self.is_kept(shape, dropout_seed), ms.uint8))


class _MaskedAdd(nn.Cell):
    """Computes `residual + scale * x * mask` in one call. The backward pass keeps only the mask.

    `residual` has the shape of `x`, or is a constant scalar.
    """

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.addcmul = ops.auto_generate.AddcmulExt()

    def construct(self, residual: Tensor, x: Tensor, mask: Tensor) -> Tensor:
        return self.addcmul(residual, x, mask, self.scale)

    def bprop(self, residual: Tensor, x: Tensor, mask: Tensor, out: Tensor, dout: Tensor) -> Any:
        zero = _zero(dout.dtype)
        x_grad = cast(self.addcmul(zero, dout, mask, self.scale), x.dtype)
        return dout if residual.ndim else zero, x_grad, zeros_like(mask)


class NativeDropout(_Dropout):
    """Dropout from the NPU's random generator.

    Its masks cannot be reproduced. MindSpore steps the generator on the host, so every call waits.
    """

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
    """Creates the dropout cells of a model, and numbers them so that their masks differ."""

    def __init__(self, kernel: str, seed: int, uses_aclnn: bool = False) -> None:
        self._uses_aclnn = uses_aclnn
        self._kernel = kernel
        self._seed = seed
        self._sites = itertools.count()

    def new(self, rate: float, is_fused: bool = False, part: tuple[int, int] = (0, 1)) -> nn.Cell:
        """Return a dropout cell with the next site number. A rate of 0 also takes a number.

        `part` is the index and the count of the parts into which ranks cut the channels or heads.
        """
        site = (next(self._sites), *part)
        if not rate:
            return NoDropout()
        if self._kernel == "native":
            return NativeDropout(rate)
        if self._uses_aclnn:
            return AclnnDropout(rate, self._seed, site)
        kernel = FusedDropout if is_fused else HashedDropout
        return kernel(rate, self._seed, site)


def hash_masks_together(*dropouts: nn.Cell) -> None:
    """Let the residual dropouts of one layer share their launches on an NPU. No mask changes."""
    cells = [cell for cell in dropouts if isinstance(cell, AclnnDropout)]
    for index, cell in enumerate(cells):
        cell.layer_sites = tuple(other.site for other in cells)
        cell.index_in_layer = index


@ops.constexpr
def _int32(value: int) -> Tensor:
    return Tensor(value, ms.int32)


@ops.constexpr
def _stacked_multipliers(seed: int, sites: tuple[Site, ...], columns: int) -> Tensor:
    return Tensor(np.stack([_random_odd_numbers(seed, site, columns)[None] for site in sites]))


@ops.constexpr
def _arange(length: int) -> Tensor:
    return Tensor(np.arange(length, dtype=np.int32))


@ops.constexpr
def _zero(dtype: Any) -> Tensor:
    return Tensor(0.0, dtype)


@ops.constexpr
def _place_values(shape: tuple[int, ...]) -> Tensor:
    """Return the fp16 matrix whose product with a row of bits gives the bytes of that row."""
    byte_count = math.gcd(math.prod(shape), _BITS_PER_PACKED_ROW) // BITS_PER_BYTE
    powers_of_two = 2 ** np.arange(BITS_PER_BYTE).reshape(-1, 1)
    return Tensor(np.kron(np.eye(byte_count), powers_of_two).astype(np.float16))


@ops.constexpr
def _hash_multipliers(
    seed: int, site: Site, shape: tuple[int, ...], seed_shape: tuple[int, ...]
) -> Tensor:
    """Return an odd number for each element on the axes along which the seed is broadcast."""
    multiplier_shape = [size if seed_size == 1 else 1 for size, seed_size in zip(shape, seed_shape)]
    return Tensor(
        _random_odd_numbers(seed, site, math.prod(multiplier_shape)).reshape(multiplier_shape)
    )


@ops.constexpr
def _hash_keys(seed: int, site: Site, columns: int, threshold: int) -> Tensor:
    return Tensor(np.append(_random_odd_numbers(seed, site, columns), np.int32(threshold)))


def _random_odd_numbers(seed: int, site: Site, count: int) -> np.ndarray:
    """Return `count` numbers, which are this rank's part of the numbers of the whole site."""
    number, part, parts = site
    numbers = np.random.RandomState([seed, number]).randint(-(2**31), 2**31, (parts, count))
    return np.asarray(numbers[part] | 1, np.int32)
