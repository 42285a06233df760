"""Checks that compare the kernels of decoding with NumPy.

Each check returns a description of its result, or raises Skipped or Mismatch.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn

from transformer.config.schema import Config
from transformer.decoding.paged_graphs import NextTokenGraph
from transformer.doctor.kernel_checks import TOLERANCE, compare
from transformer.doctor.report import Skipped
from transformer.kernels.basic_ops import cast
from transformer.kernels.paged_attention import (
    BLOCK_SIZE,
    FusedPagedAttention,
    PagedSelfAttention,
    ReadBlocks,
    new_pools,
    paged_attention_kernel,
)
from transformer.model.spec import ModelSpec
from transformer.model.transformer import Transformer
from transformer.runtime.backend import decoding_backend
from transformer.runtime.device import current_chip, to_device, to_host

_STEPS = BLOCK_SIZE + 3
_TOP_K = 16


class _AttentionStep(nn.Cell):
    """Write one token of each row to the cache, and attend to the row's tokens so far."""

    def __init__(self, kernel: Any, dtype: Any) -> None:
        super().__init__()
        self.kernel = kernel
        self.attention = PagedSelfAttention(kernel)
        self.dtype = dtype

    def construct(
        self,
        qkv: Tensor,
        new_blocks: Tensor,
        slot_sources: Tensor,
        block_tables: Tensor,
        positions: Tensor,
        *tensors: Tensor,
    ) -> Tensor:
        keys, values, old_keys, old_values = tensors
        mask = (new_blocks, slot_sources, self.kernel.mask(block_tables, positions, None))
        qkv = cast(qkv, self.dtype)
        return cast(
            self.attention(qkv, (keys, old_keys), (values, old_values), mask)[0], ms.float32
        )


def check_paged_attention(config: Config) -> str:
    """Decode two rows with grouped heads across the end of a block, and compare each step.

    A step is right only if the earlier steps wrote the cache in place.
    """
    spec = ModelSpec(vocab_size=16, max_positions=_STEPS, hidden_size=64, heads=4, kv_heads=2)
    heads = spec.attention_heads
    backend = decoding_backend(spec, config.training.precision)
    kernel = paged_attention_kernel(heads, backend)
    graph = _AttentionStep(kernel, backend.dtype)
    read_blocks = ReadBlocks(kernel)
    pools = new_pools(2, 8, heads, backend.dtype)
    block_tables = np.array([[5, 2], [1, 7]])
    rows, slots = np.arange(2)[:, None], np.arange(BLOCK_SIZE)
    qkv = np.random.RandomState(0).randn(_STEPS, 2, sum(heads.widths)).astype(np.float32)
    contexts: list[np.ndarray] = []
    for position in range(_STEPS):
        column, offset = divmod(position, BLOCK_SIZE)
        blocks = block_tables[:, column]
        slot_sources = rows * (BLOCK_SIZE + 1) + np.where(slots < offset, slots, BLOCK_SIZE)
        tables, positions = block_tables[:, [0, column]], np.full((2, 1, 1), position)
        indices = (blocks, slot_sources.ravel(), tables, positions)
        inputs = [to_device(array.astype(np.int32)) for array in indices]
        old_blocks = read_blocks(inputs[0], *pools)
        contexts += to_host(graph(to_device(qkv[position]), *inputs, *pools, *old_blocks))

    by_head = qkv.reshape(_STEPS, 2, -1, heads.size).transpose(1, 2, 0, 3)  # [rows, heads, T, D]
    query, key, value = np.split(by_head, (heads.count, heads.count + heads.kv_count), 1)
    scores = query @ key.repeat(heads.group, 1).swapaxes(2, 3) * heads.scale
    weights = np.tril(np.exp(scores))
    expected = weights / weights.sum(3, keepdims=True) @ value.repeat(heads.group, 1)
    expected = expected.transpose(2, 0, 1, 3).reshape(_STEPS, 2, -1)
    result = compare([np.stack(contexts)], [expected], TOLERANCE[backend.precision])
    name = "fused" if isinstance(kernel, FusedPagedAttention) else "portable"
    return f"with the {name} kernel, {result}"


def check_top_k(config: Config) -> str:
    """Compare the most likely tokens that the device selects with those that NumPy selects."""
    if not current_chip().queues_launches:
        raise Skipped("the host selects the most likely tokens on this device")
    spec = ModelSpec(vocab_size=5003, max_positions=8, hidden_size=64, heads=4, encoder_layers=0)
    backend = decoding_backend(spec, config.training.precision)
    states = np.random.RandomState(0).randn(8, spec.hidden_size).astype(np.float32)
    graph = NextTokenGraph(Transformer(spec, backend), _TOP_K)
    log_probs, summary = to_host(*graph(to_device(states)))
    values, tokens = summary[:, 1 : 1 + _TOP_K], summary[:, 1 + _TOP_K :].astype(int)
    expected = [np.sort(log_probs)[:, -_TOP_K:], np.take_along_axis(log_probs, tokens, 1)]
    return compare([np.sort(values), values], expected, 2e-3)  # Some chips compare in fp16.
