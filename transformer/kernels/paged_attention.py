"""The attention kernels for a paged KV cache, which they write in place.

The keys of one layer are a pool [blocks, block size, key heads * D], and so are its values. In
shapes, R is rows, T queries in a row, H heads, D the head size, W the width of the block tables,
and S = W * block size.

A hidden key gets the weight 0, but 0 times NaN is NaN. So a row must not read what an earlier owner
of a block left there. A write therefore fills every slot of its block, and the caller pads each
block table with the row's own blocks.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, mint, nn, ops

from transformer.kernels.attention import AclnnAttention, PortableAttention
from transformer.kernels.basic_ops import cast, reshape, transpose
from transformer.kernels.dropout import NoDropout
from transformer.kernels.heads import AttentionHeads
from transformer.runtime.backend import FLASH_MAX_HEAD_SIZE, FLASH_MAX_HEADS, Backend
from transformer.runtime.jit import jit

BLOCK_SIZE = 16  # The fused operator needs a multiple of 16. Beams share more of smaller blocks.

ascend_paged_attention = ops.fused_infer_attention_score

_FUSED_MAX_KEY_WIDTH = 65535
_FUSED_MAX_POOL_SIZE = 2**31 - 1
_HAS_INDEX_COPY = hasattr(ops.auto_generate, "InplaceIndexCopy")  # MindSpore 2.7.0 lacks it.


class PortablePagedAttention(nn.Cell):
    """Gathers the blocks of each row, and attends to them with standard MindSpore operators."""

    def __init__(self, heads: AttentionHeads) -> None:
        super().__init__()
        self.widths = heads.widths
        self.attention = PortableAttention(heads, NoDropout())
        self.scatter_update = ops.ScatterUpdate()
        self.halves = ops.Split(1, 2)

    def key_positions(self, block_tables: Tensor) -> Tensor:
        """Return the positions [S] that the block tables [R, W] cover."""
        return cast(ops.range(0, block_tables.shape[1] * BLOCK_SIZE, 1), ms.int32)

    def mask(self, block_tables: Tensor, last_visible: Tensor, bias: Tensor | None) -> Any:
        """Return what `construct` needs to know about a batch, once for all layers.

        `last_visible` [R, T or 1, 1] is the last position that each query sees. `bias` is
        [R, H, T, S].
        """
        visible = cast(self.key_positions(block_tables) <= last_visible, ms.float32)
        penalties = self.attention.prepare(visible)
        return reshape(block_tables, (-1,)), penalties if bias is None else penalties + bias

    def add_bias(self, mask: Any, bias: Tensor) -> Any:
        """Add one layer's bias [R, H, T, S] to a mask that was made without a bias."""
        return mask[0], mask[1] + bias

    def construct(self, query: Tensor, keys: Tensor, values: Tensor, mask: Any) -> Tensor:
        """Return the context [R * T, H * D] for a query of the same shape."""
        blocks, penalties = mask
        kernel = self.attention
        rows = penalties.shape[0]
        query = kernel.split_heads(query, rows, kernel.heads)
        key = kernel.split_heads(self.take(keys, blocks), rows, kernel.kv_heads)
        value = kernel.split_heads(self.take(values, blocks), rows, kernel.kv_heads)
        return kernel.merge_heads(kernel.attend_grouped(query, key, value, penalties, None))

    def split_qkv(self, qkv: Tensor) -> Any:
        return (qkv[:, : self.widths[0]],) + self.split_kv(qkv[:, self.widths[0] :])

    def split_kv(self, kv: Tensor) -> Any:
        return self.halves(kv)

    def take(self, tensor: Tensor, indices: Tensor) -> Tensor:
        """Return the slices of the first axis that the vector `indices` names."""
        return ops.gather(tensor, indices, 0)

    def write(self, pool: Tensor, blocks: Tensor, tokens: Tensor) -> Tensor:
        """Replace the blocks [R] of the pool with `tokens` [R * block size, width], in place.

        Return the pool. The caller must use that result, or else the compiler may drop the write.
        """
        return self.scatter_update(pool, blocks, reshape(tokens, (-1, BLOCK_SIZE, self.widths[1])))


class AclnnPagedAttention(PortablePagedAttention):
    """The steps of `PortablePagedAttention`, with operators that all reach aclnn on an NPU."""

    def __init__(self, heads: AttentionHeads) -> None:
        super().__init__(heads)
        self.attention = AclnnAttention(heads, NoDropout())
        self.split = ops.auto_generate.SplitWithSize()

    def key_positions(self, block_tables: Tensor) -> Tensor:
        return mint.arange(block_tables.shape[1] * BLOCK_SIZE, dtype=ms.int32)

    def mask(self, block_tables: Tensor, last_visible: Tensor, bias: Tensor | None) -> Any:
        hidden = self.key_positions(block_tables) > last_visible  # [R, T or 1, S]
        return block_tables, ops.expand_dims(hidden, 1), bias

    def add_bias(self, mask: Any, bias: Tensor) -> Any:
        return mask[0], mask[1], bias

    def construct(self, query: Tensor, keys: Tensor, values: Tensor, mask: Any) -> Tensor:
        return self.attend_gathered(query, keys, values, mask)

    def attend_gathered(self, query: Tensor, keys: Tensor, values: Tensor, mask: Any) -> Tensor:
        block_tables, hidden, bias = mask
        rows = block_tables.shape[0]
        blocks = reshape(block_tables, (-1,))
        key = reshape(self.take(keys, blocks), (rows, -1, self.widths[1]))
        value = reshape(self.take(values, blocks), (rows, -1, self.widths[1]))
        query = reshape(query, (rows, -1, self.widths[0]))
        return self.attention(query, key, value, hidden, bias, None)

    def split_qkv(self, qkv: Tensor) -> Any:
        return self.split(qkv, self.widths, 1)

    def split_kv(self, kv: Tensor) -> Any:
        return self.split(kv, self.widths[1:], 1)

    def take(self, tensor: Tensor, indices: Tensor) -> Tensor:
        return mint.index_select(tensor, 0, indices)

    def write(self, pool: Tensor, blocks: Tensor, tokens: Tensor) -> Tensor:
        contents = reshape(tokens, (-1, BLOCK_SIZE, self.widths[1]))
        if _HAS_INDEX_COPY:
            return pool.index_copy_(0, blocks, contents)
        return self.scatter_update(pool, blocks, contents)


class FusedPagedAttention(AclnnPagedAttention):
    """The paged attention of Atlas A2 and A3, which reads the blocks where they are.

    A prefill, which has several queries a row, still gathers its blocks.
    """

    def __init__(self, heads: AttentionHeads) -> None:
        super().__init__(heads)
        self.heads = heads.count
        self.kv_heads = heads.kv_count
        self.head_size = heads.size
        self.scale = heads.scale

    def construct(self, query: Tensor, keys: Tensor, values: Tensor, mask: Any) -> Tensor:
        block_tables, hidden, bias = mask
        rows, table_width = block_tables.shape
        is_decoding = query.shape[0] == rows
        if not is_decoding or bias is not None or not _fits(keys.shape, rows * table_width):
            return self.attend_gathered(query, keys, values, mask)
        _check_fused_contract(
            self.heads, self.head_size, keys.shape, (query.dtype, keys.dtype, block_tables.dtype)
        )
        context, _ = ascend_paged_attention(
            reshape(query, (rows, 1, -1)),
            [keys],
            [values],
            atten_mask=hidden,
            # MindSpore would download a tensor of lengths, and wait for it in every attention.
            # So all rows have the same constant length, and the mask hides the rest.
            actual_seq_lengths_kv=(table_width * BLOCK_SIZE,) * rows,
            block_table=block_tables,
            num_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            scale=self.scale,  # The operator's default is 1.
            input_layout="BSH",
            block_size=BLOCK_SIZE,
            inner_precise=0,  # The default computes the softmax of fp16 scores in fp16.
        )
        return reshape(context, (rows, -1))


class ReadBlocks(nn.Cell):
    """Returns the same blocks [R] of each pool.

    This must be a graph of its own. If one graph reads a pool both before and after it writes
    that pool, MindSpore copies the whole pool for each of the reads.
    """

    def __init__(self, kernel: PortablePagedAttention) -> None:
        super().__init__()
        self.kernel = kernel

    @jit
    def construct(self, blocks: Tensor, *pools: Tensor) -> tuple[Tensor, ...]:
        contents: tuple[Tensor, ...] = ()
        for pool in pools:
            contents += (self.kernel.take(pool, blocks),)
        return contents


class PagedSelfAttention(nn.Cell):
    """Stores the keys and values of the new tokens in the cache, and then attends to the cache.

    The new tokens of a row all belong to one block, and that block is written as a whole, because
    MindSpore would copy the pool to view it as single slots. `keys` and `values` are each a pair:
    the pool, and the rows' old blocks from `ReadBlocks`. A beam leaves a shared block
    by reading that block and writing another. `mask` has three parts:

    - `new_blocks` [R] receives the old and the new tokens.
    - `slot_sources` [R * block size] says what each slot of these blocks gets. It indexes the
      R * (block size + T) tokens in which each row's old block is followed by its new tokens.
    - The result of the kernel's `mask`.
    """

    def __init__(self, kernel: PortablePagedAttention) -> None:
        super().__init__()
        self.kernel = kernel
        self.key_width = kernel.widths[1]

    def add_bias(self, mask: Any, bias: Tensor) -> Any:
        """Add one layer's position bias [1, H, R * T, S] to the mask."""
        new_blocks, slot_sources, attention_mask = mask
        bias = reshape(bias, (bias.shape[1], new_blocks.shape[0], -1, bias.shape[3]))
        bias = transpose(bias, (1, 0, 2, 3))
        return new_blocks, slot_sources, self.kernel.add_bias(attention_mask, bias)

    def construct(self, qkv: Tensor, keys: Any, values: Any, mask: Any) -> Any:
        new_blocks, slot_sources, attention_mask = mask
        query, key, value = self.kernel.split_qkv(qkv)
        keys_written = self.store(keys[0], keys[1], key, new_blocks, slot_sources)
        values_written = self.store(values[0], values[1], value, new_blocks, slot_sources)
        query = ops.depend(query, (keys_written, values_written))
        # This reads each pool once, for cross-attention too. MindSpore would copy a pool that the
        # graph reads in two places.
        key_pool, value_pool = ops.stop_gradient(keys[0]), ops.stop_gradient(values[0])
        return self.kernel(query, key_pool, value_pool, attention_mask), (key_pool, value_pool)

    def store(
        self, pool: Tensor, old: Tensor, new: Tensor, new_blocks: Tensor, slot_sources: Tensor
    ) -> Tensor:
        tokens = ops.concat((old, reshape(new, (old.shape[0], -1, self.key_width))), 1)
        tokens = self.kernel.take(reshape(tokens, (-1, self.key_width)), slot_sources)
        return self.kernel.write(pool, new_blocks, tokens)


def new_pools(count: int, block_count: int, heads: AttentionHeads, dtype: Any) -> list[Parameter]:
    """Return `count` pools, each for the keys or the values of one layer.

    They are parameters, because MindSpore copies any other tensor that it reads after a write.
    """
    shape = (block_count, BLOCK_SIZE, heads.widths[1])
    pools = []
    for index in range(count):
        # On a CPU, the blocks of this array take no memory until they are written.
        zeros = np.zeros(shape, np.float16 if dtype == ms.float16 else np.float32)
        pool = Parameter(Tensor.from_numpy(zeros), f"kv_cache.{index}", requires_grad=False)
        if pool.dtype != dtype:
            pool.set_dtype(dtype)  # With NumPy 2, a bf16 parameter cannot be created directly.
        pools.append(pool)
    return pools


def paged_attention_kernel(heads: AttentionHeads, backend: Backend) -> PortablePagedAttention:
    """Return the backend's kernel. The fused one has the same needs as flash attention."""
    if backend.attention == "flash":
        return FusedPagedAttention(heads)
    return AclnnPagedAttention(heads) if backend.uses_aclnn else PortablePagedAttention(heads)


@ops.constexpr
def _fits(pool_shape: tuple[int, int, int], table_entries: int) -> bool:
    """Return True if the fused operator accepts a pool of this size with these block tables."""
    blocks, block_size, width = pool_shape
    is_small_enough = blocks * block_size * width <= _FUSED_MAX_POOL_SIZE
    return table_entries <= blocks and width <= _FUSED_MAX_KEY_WIDTH and is_small_enough


@ops.constexpr
def _check_fused_contract(
    heads: int, head_size: int, pool_shape: tuple[int, int, int], dtypes: tuple[Any, Any, Any]
) -> None:
    """Raise a ValueError if the fused paged attention does not support these sizes and types.

    This runs at compile time. The compiler itself accepts inputs that the kernel cannot handle.
    """
    query_dtype, key_dtype, table_dtype = dtypes
    is_half_precision = query_dtype in (ms.float16, ms.bfloat16) and query_dtype == key_dtype
    is_head_size_valid = head_size % 16 == 0 and head_size <= FLASH_MAX_HEAD_SIZE
    rules = {
        "a query and a cache that are both fp16 or both bf16": is_half_precision,
        f"a head size that is a multiple of 16, up to {FLASH_MAX_HEAD_SIZE}": is_head_size_valid,
        f"at most {FLASH_MAX_HEADS} heads": heads <= FLASH_MAX_HEADS,
        f"blocks of {BLOCK_SIZE} tokens": pool_shape[1] == BLOCK_SIZE,
        "int32 block tables": table_dtype == ms.int32,
    }
    for rule, is_met in rules.items():
        if not is_met:
            raise ValueError(
                f"the fused paged attention needs {rule}, but got {heads} heads of size "
                f"{head_size}, a cache of shape {pool_shape} and the types {dtypes}. "
                "Set MINDSEQ_KERNELS=portable."
            )
