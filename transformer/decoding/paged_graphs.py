"""The graphs that decode over a paged KV cache. `paged_inputs.py` prepares their inputs.

`cache` holds a pool of keys and a pool of values for each decoder layer, which the graphs write in
place. In shapes, R is rows, T tokens in a row, H heads, S keys and V the vocabulary size.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor, mint, nn, ops

from transformer.kernels.basic_ops import cast, reshape, transpose
from transformer.kernels.paged_attention import PagedSelfAttention, paged_attention_kernel
from transformer.kernels.projection import whole_vocabulary_projection
from transformer.model.transformer import Transformer
from transformer.runtime.jit import jit


class PagedEncoderGraph(nn.Cell):
    """Encodes one source in each row, and writes its cross-attention keys and values."""

    def __init__(self, model: Transformer) -> None:
        super().__init__(auto_prefix=False)
        self.model = model
        self.kernel = paged_attention_kernel(model.heads, model.backend)

    @jit
    def construct(self, ids: Tensor, mask: Tensor, blocks: Tensor, *cache: Tensor) -> Tensor:
        memory = self.model.encode(ids, mask, None)
        projections = self.model.project_memory(memory)
        written: tuple[Tensor, ...] = ()
        for index in range(len(projections)):
            key, value = self.kernel.split_kv(projections[index])
            written += (self.kernel.write(cache[2 * index], blocks, key),)
            written += (self.kernel.write(cache[2 * index + 1], blocks, value),)
        return ops.depend(memory, written)  # Nothing reads this, but a graph needs an output.


class PagedDecoderGraph(nn.Cell):
    """Runs the decoder on T new tokens in each row, and returns the final states [R * T, C].

    T is 1 for decoding, and the block size for a prefill. `tensors` holds the cache, and then the
    outputs of `ReadBlocks`.
    """

    def __init__(self, model: Transformer) -> None:
        super().__init__(auto_prefix=False)
        self.model = model
        self.heads = model.heads.count
        self.adds_bias = model.spec.has_shared_bias
        self.kernel = paged_attention_kernel(model.heads, model.backend)
        self.self_attention = PagedSelfAttention(self.kernel)

    @jit
    def construct(
        self,
        ids: Tensor,
        positions: Tensor,
        new_blocks: Tensor,
        slot_sources: Tensor,
        block_tables: Tensor,
        source_block_tables: Tensor,
        last_source_positions: Tensor,
        *tensors: Tensor,
    ) -> Tensor:
        decoder = self.model.decoder
        cache, old_blocks = tensors[: 2 * decoder.depth], tensors[2 * decoder.depth :]
        rows = block_tables.shape[0]
        position_encoding = bias = None
        if decoder.has_position_encoding:
            key_positions = self.kernel.key_positions(block_tables)
            position_encoding = decoder.relative_bias(positions, key_positions)
            if self.adds_bias:  # [1, H, R * T, S] becomes [R, H, T, S].
                bias = reshape(position_encoding, (self.heads, rows, -1, key_positions.shape[0]))
                bias = transpose(bias, (1, 0, 2, 3))
        self_mask = self.kernel.mask(block_tables, reshape(positions, (rows, -1, 1)), bias)
        cross_mask = cross_cache = None
        if self.model.has_encoder:
            last_visible = reshape(last_source_positions, (rows, -1, 1))
            cross_mask = self.kernel.mask(source_block_tables, last_visible, None)
            cross_cache = (self.kernel, (None, None) * decoder.depth)
        hidden_states, _ = decoder.run_layers(
            decoder.embedding(self.model.target_table(), ids, positions, None),
            ((new_blocks, slot_sources, self_mask), position_encoding, cross_mask),
            None,
            None,
            (self.self_attention, zip(cache, old_blocks)),
            cross_cache,
        )
        return decoder.norm(hidden_states[-1])


class NextTokenGraph(nn.Cell):
    """Turns final states into log-probabilities [R, V] and the log-sum-exp of the logits [R, 1].

    If `top_k` is not 0, the second output is [R, 1 + 2 * top_k]: the log-sum-exp, the largest
    log-probabilities, and their tokens as fp32. The host can then download all of them at once.
    """

    def __init__(self, model: Transformer, top_k: int) -> None:
        super().__init__(auto_prefix=False)
        self.model = model
        self.top_k = top_k
        self.uses_aclnn = model.backend.uses_aclnn
        self.rounds_top_k = not model.backend.has_fp32_matmul  # Such chips compare in fp16.
        self.projection = whole_vocabulary_projection(
            model.spec.vocab_size, model.backend, *model.spec.logit_shape
        )

    @jit
    def construct(self, states: Tensor) -> Any:
        table = self.projection.prepare_table(self.model.output_table())
        bias = self.model.output_bias if self.model.has_output_bias else None
        log_probs, logsumexp = self.projection(self.model.scale_final_states(states), table, bias)
        if not self.top_k:
            return log_probs, logsumexp
        if self.uses_aclnn:
            values, tokens = mint.topk(log_probs, self.top_k)
        else:
            values, tokens = ops.topk(log_probs, self.top_k)
        if self.rounds_top_k:
            values = ops.gather_elements(log_probs, 1, tokens)
        tokens = cast(cast(tokens, ms.int32), ms.float32)
        return log_probs, ops.concat((logsumexp, values, tokens), 1)
