"""Attention. B rows, H heads, T queries, S keys, D head size.

A kernel's `prepare` turns `visible` (fp32 [B, T or 1, S], 1 where a query may see a key, and at
least one for each query) into its own form of mask, once for all layers.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from transformer.kernels.basic import batch_matmul, batch_matmul_nt, cast, matmul, reshape, row_sums
from transformer.runtime.backend import FLASH_MAX_HEAD_SIZE, FLASH_MAX_HEADS, FLASH_MAX_ROWS

ascend_flash_attention = ops.flash_attention_score

_HIDDEN = 3e4  # fits fp16, in which exported graphs usually run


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


class PortableAttention(nn.Cell):
    """`mask_heads` is 1, or H where a copy of the mask for each head beats broadcasting it."""

    def __init__(
        self, head_size: int, dropout: nn.Cell, mask_heads: int, scaled: bool = True
    ) -> None:
        super().__init__()
        self.mask_heads = mask_heads
        self.scale = head_size**-0.5 if scaled else 1.0
        self.dropout = dropout
        self.softmax = ops.Softmax()
        self.training_softmax = _CpuSoftmax() if mask_heads > 1 else self.softmax

    def prepare(self, visible: Tensor) -> Tensor:
        mask = ops.expand_dims((visible - 1.0) * _HIDDEN, 1)  # added to the scores
        return ops.concat((mask,) * self.mask_heads, 1) if self.mask_heads > 1 else mask

    def construct(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, noise: Tensor | None
    ) -> Tensor:
        # query [B, H, T, D]; key, value [B, H, S, D]; noise [B * T, 1]
        scores = cast(batch_matmul_nt(query * self.scale, key), ms.float32) + mask
        if noise is None:
            return batch_matmul(cast(self.softmax(scores), value.dtype), value)
        # The gradient of a softmax sums over rows, which a CPU does fast only with two axes.
        weights = self.training_softmax(reshape(scores, (-1, scores.shape[-1])))
        weights = reshape(weights, scores.shape)  # [B, H, T, S]
        weights = self.dropout(weights, reshape(noise, (query.shape[0], 1, -1, 1)))
        return batch_matmul(cast(weights, value.dtype), value)


class FlashAttention(nn.Cell):
    """The fused kernel of Atlas A2 and A3, with a block mask that keeps packed pairs apart."""

    def __init__(self, head_size: int, scaled: bool = True) -> None:
        super().__init__()
        self.scale = head_size**-0.5 if scaled else 1.0

    def prepare(self, visible: Tensor) -> Tensor:
        return ops.expand_dims(cast(1.0 - visible, ms.uint8), 1)  # [B, 1, T, S], 1 = discard

    def construct(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, noise: Tensor | None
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
