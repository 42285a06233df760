"""Attention. B rows, H heads, T queries, S keys, D head size.

A kernel turns segment numbers into its own form of `mask`, once for all layers. `attend_self` and
`attend_cross` take the projections as their matmuls leave them, and give [B * T, H * D].
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from transformer.kernels import cpu_operators
from transformer.kernels.basic_ops import (
    batch_matmul,
    batch_matmul_nt,
    cast,
    matmul,
    reshape,
    row_sums,
    transpose,
)
from transformer.kernels.dropout import HashedDropout
from transformer.kernels.heads import AttentionHeads
from transformer.kernels.segments import visible_keys
from transformer.runtime.backend import FLASH_MAX_HEAD_SIZE, FLASH_MAX_HEADS, FLASH_MAX_ROWS

ascend_flash_attention = ops.flash_attention_score

_HIDDEN = 3e4  # fits fp16, in which exported graphs usually run


class _ByHeads(nn.Cell):
    """A kernel whose `construct` takes queries [B, H, T, D], and keys and values [B, H, S, D].

    Its `prepare` makes a mask of fp32 [B, T or 1, S], which is 1 where a query may see a key, and
    that at least once for each query.
    """

    def __init__(self, heads: AttentionHeads) -> None:
        super().__init__()
        self.heads, self.head_size, self.scale = heads.count, heads.size, heads.scale
        self.key_heads, self.halves, self.thirds = heads.kv_count, ops.Split(1, 2), ops.Split(1, 3)
        self.key_head_of = Tensor([head // heads.group for head in range(heads.count)], ms.int32)

    def mask(self, query_segments: Tensor, key_segments: Tensor, causal: bool) -> Tensor:
        return self.prepare(visible_keys(query_segments, key_segments, causal))

    def attend_self(
        self, qkv: Tensor, mask: Tensor, bias: Tensor | None, dropout_seed: Tensor | None
    ) -> Tensor:
        # bias [1, H, T, T]
        query, key, value = self.split_qkv(qkv, mask.shape[0])
        mask = mask if bias is None else mask + bias
        return self.joined(self.grouped(query, key, value, mask, dropout_seed))

    def attend_cross(
        self, query: Tensor, kv: Tensor, mask: Tensor, dropout_seed: Tensor | None
    ) -> Tensor:
        key, value = self.split_kv(kv, mask.shape[0])
        query = self.by_heads(query, mask.shape[0], self.heads)
        return self.joined(self.grouped(query, key, value, mask, dropout_seed))

    def grouped(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout_seed: Tensor | None
    ) -> Tensor:
        """For keys and values that may have fewer heads."""
        if self.key_heads < self.heads:
            key, value = (
                ops.gather(key, self.key_head_of, 1),
                ops.gather(value, self.key_head_of, 1),
            )
        return self.construct(query, key, value, mask, dropout_seed)

    def split_qkv(self, qkv: Tensor, rows: int) -> Any:
        return self.apart(self.by_heads(qkv, rows, self.heads + 2 * self.key_heads))

    def apart(self, heads: Tensor) -> Any:
        if self.key_heads == self.heads:
            return self.thirds(heads)
        return (heads[:, : self.heads],) + self.halves(heads[:, self.heads :])

    def split_kv(self, kv: Tensor, rows: int) -> Any:
        return self.halves(self.by_heads(kv, rows, 2 * self.key_heads))

    def by_heads(self, x: Tensor, rows: int, heads: int) -> Tensor:
        """[B * T, heads * D] to [B, heads, T, D]."""
        return transpose(reshape(x, (rows, -1, heads, self.head_size)), (0, 2, 1, 3))

    def joined(self, context: Tensor) -> Tensor:
        return reshape(transpose(context, (0, 2, 1, 3)), (-1, self.heads * self.head_size))


class _CpuSoftmax(nn.Cell):
    """Over the rows of a matrix. The stock gradient broadcasts, which is dear on a CPU."""

    def __init__(self) -> None:
        super().__init__()
        self.softmax = ops.Softmax()

    def construct(self, scores: Tensor) -> Tensor:
        return self.softmax(scores)

    def bprop(self, scores: Tensor, out: Tensor, dout: Tensor) -> Any:
        ones = ops.ones((1, out.shape[1]), ms.float32)
        return (out * (dout - matmul(row_sums(out * dout), ones)),)


class PortableAttention(_ByHeads):
    """`mask_heads` is 1, or H where a copy of the mask for each head beats broadcasting it."""

    def __init__(self, heads: AttentionHeads, dropout: nn.Cell, mask_heads: int = 1) -> None:
        super().__init__(heads)
        self.mask_heads = mask_heads
        self.dropout = dropout
        self.softmax = ops.Softmax()
        self.training_softmax = _CpuSoftmax() if mask_heads > 1 else self.softmax

    def prepare(self, visible: Tensor) -> Tensor:
        mask = ops.expand_dims((visible - 1.0) * _HIDDEN, 1)  # added to the scores
        return ops.concat((mask,) * self.mask_heads, 1) if self.mask_heads > 1 else mask

    def construct(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout_seed: Tensor | None
    ) -> Tensor:
        # query [B, H, T, D]; key, value [B, H, S, D]; noise [B * T, 1]
        scores = cast(batch_matmul_nt(query * self.scale, key), ms.float32) + mask
        if dropout_seed is None:
            return batch_matmul(cast(self.softmax(scores), value.dtype), value)
        # The gradient of a softmax sums over rows, which a CPU does fast only with two axes.
        weights = self.training_softmax(reshape(scores, (-1, scores.shape[-1])))
        weights = reshape(weights, scores.shape)  # [B, H, T, S]
        weights = self.dropout(weights, reshape(dropout_seed, (query.shape[0], 1, -1, 1)))
        return batch_matmul(cast(weights, value.dtype), value)


class FlashAttention(_ByHeads):
    """The fused kernel of Atlas A2 and A3, with a block mask that keeps packed pairs apart."""

    def prepare(self, visible: Tensor) -> Tensor:
        return ops.expand_dims(cast(1.0 - visible, ms.uint8), 1)  # [B, 1, T, S], 1 = discard

    def construct(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout_seed: Tensor | None
    ) -> Tensor:
        check_flash_contract(
            (query.shape, key.shape, value.shape, mask.shape),
            (query.dtype, key.dtype, value.dtype, mask.dtype),
        )
        return ascend_flash_attention(
            query,
            key,
            value,
            query.shape[1],
            attn_mask=mask,
            scalar_value=self.scale,  # its default is 1
            input_layout="BNSD",
            sparse_mode=0,  # the mask alone decides, as the default window is unbounded
        )


class FusedAttention(nn.Cell):
    """Ours for a CPU. It works a sentence at a time, so the rest of a row costs nothing."""

    def __init__(self, heads: AttentionHeads, dropout: nn.Cell) -> None:
        super().__init__()
        self.heads, self.dropout = heads.count, dropout
        self.drops = isinstance(dropout, HashedDropout)
        self.attention = cpu_operators.attention(heads.count * heads.size)
        self.options = Tensor(heads.options, ms.float32)

    def mask(self, query_segments: Tensor, key_segments: Tensor, causal: bool) -> Tensor:
        flag = ops.full((key_segments.shape[0], 1), int(causal), dtype=ms.int32)
        return ops.concat((cast(query_segments, ms.int32), cast(key_segments, ms.int32), flag), 1)

    def attend_self(
        self, qkv: Tensor, mask: Tensor, bias: Tensor | None, dropout_seed: Tensor | None
    ) -> Tensor:
        return self.construct(
            qkv,
            cpu_operators.ABSENT,
            cpu_operators.ABSENT if bias is None else bias,
            mask,
            dropout_seed,
        )

    def attend_cross(
        self, query: Tensor, kv: Tensor, mask: Tensor, dropout_seed: Tensor | None
    ) -> Tensor:
        return self.construct(query, kv, cpu_operators.ABSENT, mask, dropout_seed)

    def construct(
        self, own: Tensor, memory: Tensor, bias: Tensor, mask: Tensor, dropout_seed: Tensor | None
    ) -> Tensor:
        if dropout_seed is None or not self.drops:
            return self.attention(
                own, memory, bias, mask, cpu_operators.ABSENT, cpu_operators.ABSENT, self.options
            )
        key_length = (memory if memory.ndim else own).shape[0] // mask.shape[0]
        keys = self.dropout.keys(self.heads * key_length)
        return self.attention(own, memory, bias, mask, dropout_seed, keys, self.options)


@ops.constexpr
def check_flash_contract(shapes: tuple[tuple[int, ...], ...], dtypes: tuple[Any, ...]) -> None:
    """Runs while the graph compiles, which by itself accepts inputs that the kernel does not."""
    query, key, value, mask = shapes
    rows, heads, queries, head_size = query
    rules = {
        "query, key and value all fp16 or all bf16": dtypes[0] in (ms.float16, ms.bfloat16)
        and dtypes[0] == dtypes[1] == dtypes[2],
        "a bool or uint8 mask": dtypes[3] in (ms.bool_, ms.uint8),
        "keys and values of shape [B, H, S, D]": key == value == (rows, heads, key[2], head_size),
        "a mask of shape [B, 1, T, S]": mask == (rows, 1, queries, key[2]),
        f"a head size that is a multiple of 16, up to {FLASH_MAX_HEAD_SIZE}": head_size % 16 == 0
        and head_size <= FLASH_MAX_HEAD_SIZE,
        f"at most {FLASH_MAX_HEADS} heads": heads <= FLASH_MAX_HEADS,
        f"at most {FLASH_MAX_ROWS} rows": rows <= FLASH_MAX_ROWS,
    }
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(
                f"flash attention needs {rule}, but got shapes {shapes} and types {dtypes}. "
                "Set runtime.attention to portable."
            )
