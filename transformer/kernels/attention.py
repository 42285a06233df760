"""The attention kernels. In shapes, B is rows, H heads, T queries, S keys and D the head size.

Every kernel has the same three methods. `mask` converts segment numbers to the form that the kernel
needs, once for all layers. `attend_self` and `attend_cross` take the outputs of the query, key and
value projections, and return [B * T, H * D].
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, nn, ops

from transformer.kernels import cpu_operators
from transformer.kernels.basic_ops import (
    batch_matmul,
    batch_matmul_nt,
    cast,
    reshape,
    transpose,
)
from transformer.kernels.dropout import BITS_PER_BYTE, AclnnDropout, HashedDropout, NoDropout
from transformer.kernels.heads import AttentionHeads
from transformer.kernels.segments import visible_keys
from transformer.runtime.backend import FLASH_MAX_HEAD_SIZE, FLASH_MAX_HEADS, FLASH_MAX_ROWS

ascend_flash_attention = ops.flash_attention_score

# This is subtracted from masked scores. It must fit fp16, in which exported graphs usually run.
_MASK_PENALTY = 3e4


class PortableAttention(nn.Cell):
    """Scaled dot-product attention, built from standard MindSpore operators."""

    def __init__(self, heads: AttentionHeads, dropout: nn.Cell) -> None:
        super().__init__()
        self.heads = heads.count
        self.kv_heads = heads.kv_count
        self.head_size = heads.size
        self.scale = heads.scale
        self.dropout = dropout
        self.softmax = ops.Softmax()
        self.halves = ops.Split(1, 2)
        self.thirds = ops.Split(1, 3)
        self.kv_head_indices = Tensor(
            [head // heads.group for head in range(heads.count)], ms.int32
        )

    def mask(self, query_segments: Tensor, key_segments: Tensor, causal: bool) -> Tensor:
        return self.prepare(visible_keys(query_segments, key_segments, causal))

    def attend_self(
        self, qkv: Tensor, mask: Tensor, bias: Tensor | None, dropout_seed: Tensor | None
    ) -> Tensor:
        # bias [1, H, T, T]
        query, key, value = self.split_qkv(qkv, mask.shape[0])
        mask = mask if bias is None else mask + bias
        return self.merge_heads(self.attend_grouped(query, key, value, mask, dropout_seed))

    def attend_cross(
        self, query: Tensor, kv: Tensor, mask: Tensor, dropout_seed: Tensor | None
    ) -> Tensor:
        key, value = self.split_kv(kv, mask.shape[0])
        query = self.split_heads(query, mask.shape[0], self.heads)
        return self.merge_heads(self.attend_grouped(query, key, value, mask, dropout_seed))

    def attend_grouped(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout_seed: Tensor | None
    ) -> Tensor:
        """Run the attention, after repeating any key and value heads that several queries share."""
        if self.kv_heads < self.heads:
            key = ops.gather(key, self.kv_head_indices, 1)
            value = ops.gather(value, self.kv_head_indices, 1)
        return self.construct(query, key, value, mask, dropout_seed)

    def split_qkv(self, qkv: Tensor, rows: int) -> Any:
        """Split the stacked projection [B * T, width] into query, key and value heads."""
        return self.split_stacked_heads(self.split_heads(qkv, rows, self.heads + 2 * self.kv_heads))

    def split_stacked_heads(self, heads: Tensor) -> Any:
        """Split [B, all heads, T, D] into the query heads, the key heads and the value heads."""
        if self.kv_heads == self.heads:
            return self.thirds(heads)
        return (heads[:, : self.heads],) + self.halves(heads[:, self.heads :])

    def split_kv(self, kv: Tensor, rows: int) -> Any:
        """Split the stacked projection [B * S, width] into key and value heads."""
        return self.halves(self.split_heads(kv, rows, 2 * self.kv_heads))

    def split_heads(self, x: Tensor, rows: int, heads: int) -> Tensor:
        """Rearrange [B * T, heads * D] as [B, heads, T, D]."""
        return transpose(reshape(x, (rows, -1, heads, self.head_size)), (0, 2, 1, 3))

    def merge_heads(self, context: Tensor) -> Tensor:
        """Rearrange [B, H, T, D] as [B * T, H * D]."""
        return reshape(transpose(context, (0, 2, 1, 3)), (-1, self.heads * self.head_size))

    def prepare(self, visible: Tensor) -> Tensor:
        """Return the mask that is added to the scores.

        `visible` is fp32 [B, T or 1, S], and is 1 where a query may see a key. Every query must be
        able to see at least one key.
        """
        return ops.expand_dims((visible - 1.0) * _MASK_PENALTY, 1)

    def construct(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout_seed: Tensor | None
    ) -> Tensor:
        # query [B, H, T, D]; key, value [B, H, S, D]; dropout_seed [B * T, 1]
        scores = cast(batch_matmul_nt(query * self.scale, key), ms.float32) + mask
        if dropout_seed is None:
            return batch_matmul(cast(self.softmax(scores), value.dtype), value)
        # The gradient of a softmax sums each row. On a CPU, that is fast only for a 2-D tensor.
        weights = self.softmax(reshape(scores, (-1, scores.shape[-1])))
        weights = reshape(weights, scores.shape)  # [B, H, T, S]
        weights = self.dropout(weights, reshape(dropout_seed, (query.shape[0], 1, -1, 1)))
        return batch_matmul(cast(weights, value.dtype), value)


class AclnnAttention(nn.Cell):
    """The steps of `PortableAttention`, with operators that all reach aclnn on an NPU."""

    def __init__(self, heads: AttentionHeads, dropout: nn.Cell) -> None:
        super().__init__()
        self.heads = heads.count
        self.kv_heads = heads.kv_count
        self.head_size = heads.size
        self.widths = heads.widths
        self.scale = heads.scale
        self.dropout = dropout
        self.softmax = ops.Softmax()
        self.split = ops.auto_generate.SplitWithSize()
        self.penalty = Tensor(-_MASK_PENALTY, ms.float32)
        self.no_penalty = Tensor(0.0, ms.float32)

    def mask(self, query_segments: Tensor, key_segments: Tensor, causal: bool) -> Tensor:
        """Return a boolean tensor [B, 1, T, S] that is the opposite of `visible_keys`."""
        rows, key_length = key_segments.shape
        queries = reshape(query_segments, (rows, 1, -1, 1))
        keys = reshape(key_segments, (rows, 1, 1, key_length))
        hidden = mint.logical_or(queries != keys, keys <= 0)
        if causal:
            hidden = mint.logical_or(hidden, _is_later_key(key_length, key_length))
        # A query that has no key to see, such as padding, sees key 0.
        sees_a_key = mint.logical_not(mint.all(hidden, 3, True))
        may_be_hidden = mint.logical_or(sees_a_key, _is_later_key(1, key_length))
        return ops.stop_gradient(mint.logical_and(hidden, may_be_hidden))

    def attend_self(
        self, qkv: Tensor, mask: Tensor, bias: Tensor | None, dropout_seed: Tensor | None
    ) -> Tensor:
        qkv = reshape(qkv, (mask.shape[0], -1, qkv.shape[1]))
        query, key, value = self.split(qkv, self.widths, 2)
        return self.construct(query, key, value, mask, bias, dropout_seed)

    def attend_cross(
        self, query: Tensor, kv: Tensor, mask: Tensor, dropout_seed: Tensor | None
    ) -> Tensor:
        query = reshape(query, (mask.shape[0], -1, query.shape[1]))
        key, value = self.split(reshape(kv, (mask.shape[0], -1, kv.shape[1])), self.widths[1:], 2)
        return self.construct(query, key, value, mask, None, dropout_seed)

    def construct(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        bias: Tensor | None,
        dropout_seed: Tensor | None,
    ) -> Tensor:
        # query [B, T, H * D]; key, value [B, S, key heads * D]; bias [1, H, T, S]
        return self.attend_in_steps(query, key, value, mask, bias, dropout_seed)

    def attend_in_steps(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        bias: Tensor | None,
        dropout_seed: Tensor | None,
    ) -> Tensor:
        """Run the attention as two matmuls with a softmax between them."""
        rows, _, query_length, key_length = mask.shape
        # The query heads of a group become more rows of one matmul, so no key is repeated.
        query = reshape(self._split_heads(query), (rows, self.kv_heads, -1, self.head_size))
        scores = batch_matmul_nt(query * self.scale, self._split_heads(key))
        scores = reshape(scores, (rows, self.heads, query_length, key_length))
        penalties = mint.where(mask, self.penalty, self.no_penalty)
        penalties = penalties if bias is None else mint.add(penalties, bias)
        weights = self.softmax(mint.add(cast(scores, ms.float32), penalties))
        if dropout_seed is not None:
            weights = self.dropout(weights, reshape(dropout_seed, (rows, 1, -1, 1)))
        weights = reshape(cast(weights, value.dtype), (rows, self.kv_heads, -1, key_length))
        context = batch_matmul(weights, self._split_heads(value))
        context = reshape(context, (rows, self.heads, query_length, self.head_size))
        return reshape(transpose(context, (0, 2, 1, 3)), (-1, self.widths[0]))

    def _split_heads(self, x: Tensor) -> Tensor:
        """Rearrange [B, T, heads * D] as [B, heads, T, D]."""
        return transpose(reshape(x, x.shape[:2] + (-1, self.head_size)), (0, 2, 1, 3))


class FlashAttention(AclnnAttention):
    """The flash attention of Atlas A2 and A3. A mask separates the sentences of a packed row.

    It reads the projections in their layout, so nothing is transposed and no key head is repeated.
    """

    def __init__(self, heads: AttentionHeads, dropout: AclnnDropout | None = None) -> None:
        super().__init__(heads, NoDropout() if dropout is None else dropout)
        self.has_dropout = not isinstance(self.dropout, NoDropout)

    def construct(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        bias: Tensor | None,
        dropout_seed: Tensor | None,
    ) -> Tensor:
        rows, _, query_length, key_length = mask.shape
        drops = self.has_dropout and dropout_seed is not None
        # MindSpore accepts a dropout mask only if the bits of each query fill whole bytes.
        if bias is not None or (drops and key_length % BITS_PER_BYTE != 0):
            return self.attend_in_steps(query, key, value, mask, bias, dropout_seed)
        _check_flash_contract(rows, self.heads, self.head_size, (query.dtype, key.dtype))
        drop_mask = None
        if drops:
            shape = (rows, self.heads, query_length, key_length)
            drop_mask = self.dropout.bit_mask(shape, reshape(dropout_seed, (rows, 1, -1, 1)))
        context = ascend_flash_attention(
            query,
            key,
            value,
            self.heads,
            drop_mask=drop_mask,
            attn_mask=mask,
            keep_prob=self.dropout.keep_rate if drops else 1.0,
            scalar_value=self.scale,  # The operator's default is 1.
            input_layout="BSH",
            sparse_mode=0,  # Only the mask hides keys, because the default window has no limit.
        )
        return reshape(context, (-1, self.widths[0]))


class FusedAttention(nn.Cell):
    """The C++ attention for a CPU.

    It processes one sentence at a time, so it spends no time on padding or on the scores between
    different sentences of a row.
    """

    def __init__(self, heads: AttentionHeads, dropout: nn.Cell) -> None:
        super().__init__()
        self.heads = heads.count
        self.dropout = dropout
        self.has_dropout = isinstance(dropout, HashedDropout)
        self.attention = cpu_operators.attention(heads.count * heads.size)
        self.options = Tensor(heads.options, ms.float32)

    def mask(self, query_segments: Tensor, key_segments: Tensor, causal: bool) -> Tensor:
        """Return int32 [B, T + S + 1]: the queries' segments, the keys' segments, and `causal`."""
        causal_column = ops.full((key_segments.shape[0], 1), int(causal), dtype=ms.int32)
        return ops.concat(
            (cast(query_segments, ms.int32), cast(key_segments, ms.int32), causal_column), 1
        )

    def attend_self(
        self, qkv: Tensor, mask: Tensor, bias: Tensor | None, dropout_seed: Tensor | None
    ) -> Tensor:
        bias = cpu_operators.ABSENT if bias is None else bias
        return self.construct(qkv, cpu_operators.ABSENT, bias, mask, dropout_seed)

    def attend_cross(
        self, query: Tensor, kv: Tensor, mask: Tensor, dropout_seed: Tensor | None
    ) -> Tensor:
        return self.construct(query, kv, cpu_operators.ABSENT, mask, dropout_seed)

    def construct(
        self, query: Tensor, kv: Tensor, bias: Tensor, mask: Tensor, dropout_seed: Tensor | None
    ) -> Tensor:
        # In self-attention, `query` also holds the keys and values, and `kv` is absent.
        if dropout_seed is None or not self.has_dropout:
            return self.attention(
                query, kv, bias, mask, cpu_operators.ABSENT, cpu_operators.ABSENT, self.options
            )
        key_length = (kv if kv.ndim else query).shape[0] // mask.shape[0]
        hash_keys = self.dropout.hash_keys(self.heads * key_length)
        return self.attention(query, kv, bias, mask, dropout_seed, hash_keys, self.options)


@ops.constexpr
def _is_later_key(query_length: int, key_length: int) -> Tensor:
    """Return a boolean tensor [T, S] that is true where the key comes after the query."""
    return Tensor(np.arange(key_length) > np.arange(query_length).reshape(-1, 1))


@ops.constexpr
def _check_flash_contract(rows: int, heads: int, head_size: int, dtypes: tuple[Any, Any]) -> None:
    """Raise a ValueError if flash attention does not support these sizes and types.

    This runs at compile time. The compiler itself accepts inputs that the kernel cannot handle.
    """
    is_half_precision = dtypes[0] in (ms.float16, ms.bfloat16) and dtypes[0] == dtypes[1]
    is_head_size_valid = head_size % 16 == 0 and head_size <= FLASH_MAX_HEAD_SIZE
    rules = {
        "a query, key and value that are all fp16 or all bf16": is_half_precision,
        f"a head size that is a multiple of 16, up to {FLASH_MAX_HEAD_SIZE}": is_head_size_valid,
        f"at most {FLASH_MAX_HEADS} heads": heads <= FLASH_MAX_HEADS,
        f"at most {FLASH_MAX_ROWS} rows": rows <= FLASH_MAX_ROWS,
    }
    for rule, is_met in rules.items():
        if not is_met:
            raise ValueError(
                f"flash attention needs {rule}, but got {rows} rows, {heads} heads of size "
                f"{head_size} and the types {dtypes}. Set runtime.attention to portable."
            )
