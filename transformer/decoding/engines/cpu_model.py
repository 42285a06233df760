"""The model's forward pass, written as direct calls of the C++ operators.

A decoding step is small, so a graph with dynamic shapes spends far more time on launching its
operators than on running them. This module therefore repeats the logic of `model/layers.py`, and
the tests check that the two agree. It does not import MindSpore.

Sentences are concatenated without padding, so hidden states are [N tokens, C features].
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from transformer.decoding.arrays import aligned_empty
from transformer.model.positions import (
    alibi_slopes,
    fixed_positions,
    relative_bucket_indices,
    rotary_frequencies,
)
from transformer.model.spec import ModelSpec
from transformer.runtime import cpu_library
from transformer.runtime.cpu_library import ABSENT

_PANEL_WIDTH = 64  # The number of output features in one panel of a packed matrix.

# The linear operator computes `y = x @ weight.T + bias + factor * y`. These are the two factors.
_OVERWRITE = np.zeros(1, np.float32)
_ACCUMULATE = np.ones(1, np.float32)

# The arguments are the layer index, the projected inputs, and the array that receives the context.
AttentionFunction = Callable[[int, np.ndarray, np.ndarray], None]


class PackedMatrix:
    """A weight [F, C], stored as panels that the BLAS multiplies fastest with a few input rows."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.rows, width = matrix.shape
        self.panels = aligned_empty(math.ceil(self.rows / _PANEL_WIDTH), width, _PANEL_WIDTH)
        self.panels[-1] = 0
        for panel, first in zip(self.panels, range(0, self.rows, _PANEL_WIDTH)):
            panel[:, : self.rows - first] = matrix[first : first + _PANEL_WIDTH].T

    def take(self, rows: np.ndarray) -> np.ndarray:
        if not 0 <= rows.min() <= rows.max() < self.rows:
            raise IndexError(f"token ids must be between 0 and {self.rows - 1}")
        return np.ascontiguousarray(self.panels[rows // _PANEL_WIDTH, :, rows % _PANEL_WIDTH])


class UnpackedMatrix:
    """A weight [F, C] that is used in place. It is slower than `PackedMatrix` but needs no copy."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.rows = len(matrix)
        self.panels = np.ascontiguousarray(matrix, np.float32)

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.panels[rows]


class CpuWeights:
    """A model's weights and constants, in the forms that the C++ operators take."""

    def __init__(self, spec: ModelSpec, weights: Mapping[str, np.ndarray], packs: bool) -> None:
        self.spec = spec
        self.matrices: dict[str, PackedMatrix | UnpackedMatrix] = {}
        self.arrays: dict[str, np.ndarray] = {}
        # Read the largest weights first, while the most memory is free for their temporary copies.
        table = spec.weight_table()
        for name, info in sorted(table.items(), key=lambda item: -math.prod(item[1].shape)):
            if info.is_matmul_weight:
                layout = PackedMatrix if packs else UnpackedMatrix
                self.matrices[name.removesuffix(".weight")] = layout(weights[name])
            else:
                self.arrays[name] = np.array(weights[name], np.float32, order="C")
        self.sinusoids = fixed_positions(spec, spec.max_positions)
        self.epsilon = np.array([spec.norm_epsilon], np.float32)
        self.activation = np.array([cpu_library.ACTIVATIONS.index(spec.activation)], np.int32)
        self.logit_shape = np.array(spec.logit_shape, np.float32)
        self.heads = np.array(spec.attention_heads.options, np.float32)

    def position_bias(self, stack: str, query_positions: np.ndarray, key_count: int) -> np.ndarray:
        """Return the ALiBi or relative attention bias, [heads, queries, keys], or `ABSENT`."""
        if not self.spec.biases_attention:
            return ABSENT
        offsets = np.arange(key_count) - query_positions[:, None]
        if self.spec.positions == "alibi":
            return np.asarray(
                -alibi_slopes(self.spec.heads)[:, None, None] * np.abs(offsets), np.float32
            )
        buckets = relative_bucket_indices(self.spec, offsets, stack == "decoder")
        return np.ascontiguousarray(self.arrays[f"{stack}.relative_bias.weight"].T[:, buckets])


class ForwardPass:
    """Queues calls of the C++ operators, and runs them together in `run`.

    The arrays that the other methods return hold their values only after `run`.
    """

    def __init__(self, weights: CpuWeights, single_threaded: bool) -> None:
        self._weights = weights
        self._spec = weights.spec
        self._single_threaded = single_threaded
        self._library = cpu_library.library()
        self._calls: list[tuple[Any, ...]] = []
        self._buffers: dict[tuple[str, int], np.ndarray] = {}

    def run(self) -> None:
        self._library.run(self._calls, self._single_threaded)
        self._calls.clear()

    def stack(
        self,
        name: str,
        ids: np.ndarray,
        positions: np.ndarray,
        self_attention: AttentionFunction,
        cross_attention: AttentionFunction | None = None,
    ) -> np.ndarray:
        """Queue the stack `name` ("encoder" or "decoder"), and return its final hidden states."""
        spec = self._spec
        states = self._embed(name, ids, positions)
        context = np.empty((len(ids), spec.heads * spec.head_size), np.float32)
        rotary_inputs = self._rotary_inputs(positions) if spec.positions == "rotary" else None
        for layer in range(getattr(spec, f"{name}_layers")):
            block = f"{name}.layers.{layer}.self_attention"
            qkv = self._linear(block, "qkv", self._block_input(block, states))
            if rotary_inputs:
                self._queue("Rotate", qkv, *rotary_inputs, qkv)
            self_attention(layer, qkv, context)
            self._add_to_residual(block, "output", context, states)
            if cross_attention:
                block = f"{name}.layers.{layer}.cross_attention"
                queries = self._linear(block, "query", self._block_input(block, states))
                cross_attention(layer, queries, context)
                self._add_to_residual(block, "output", context, states)
            self._feed_forward(f"{name}.layers.{layer}.feed_forward", states)
        return self._norm(name, states, states) if spec.norm_position == "pre" else states

    def cross_attention_kv(self, encoder_states: np.ndarray) -> list[np.ndarray]:
        """Return the keys and values of the sources for each decoder layer."""
        cross_kv = []
        for layer in range(self._spec.decoder_layers):
            block = f"decoder.layers.{layer}.cross_attention"
            output = aligned_empty(len(encoder_states), self._weights.matrices[f"{block}.kv"].rows)
            cross_kv.append(self._linear(block, "kv", encoder_states, output))
        return cross_kv

    def attend(
        self,
        projections: np.ndarray,
        cross_kv: np.ndarray,
        bias: np.ndarray,
        segments: np.ndarray,
        context: np.ndarray,
    ) -> None:
        """Queue attention over whole sentences, which writes its result to `context`.

        `projections` holds the queries. If `cross_kv` is `ABSENT`, it also holds keys and values.
        """
        heads = self._weights.heads
        self._queue(
            "Attention", projections, cross_kv, bias, segments, ABSENT, ABSENT, heads, context
        )

    def attend_to_cache(
        self,
        projections: np.ndarray,
        cache: np.ndarray,
        slot_mapping: np.ndarray,
        bias: np.ndarray,
        context: np.ndarray,
    ) -> None:
        """Queue attention from one query per hypothesis to that hypothesis's slots in `cache`.

        If `projections` also holds a key and a value, they are first stored in the last slot.
        """
        heads = self._weights.heads
        self._queue("CachedAttention", projections, cache, slot_mapping, bias, heads, context)

    def log_probs(
        self, states: np.ndarray, tokens: np.ndarray, selects_top_k: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the log-probabilities of `tokens` (int32 [N, K]) and the logsumexp [N, 1].

        With `selects_top_k`, the operator first fills `tokens` with the K most likely ids.
        """
        spec = self._spec
        weights = self._weights
        table = weights.matrices["target_embedding" if spec.tie_output else "output_embedding"]
        if spec.scale_output:
            self._queue("Gate", np.full_like(states, spec.hidden_size**-0.5), states)
        bias = weights.arrays.get("output_bias", ABSENT)
        options = np.array([table.rows, selects_top_k], np.int32)
        logsumexp = np.empty((len(tokens), 1), np.float32)
        log_probs = np.empty(tokens.shape, np.float32)
        inputs = (states, table.panels, bias, weights.logit_shape, options, tokens)
        self._queue("LogProbabilities", *inputs, logsumexp, log_probs)
        return log_probs, logsumexp

    def _rotary_inputs(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the cosines and sines for `positions`, and the options of the rotary operator."""
        angles = positions[:, None] * rotary_frequencies(self._spec)
        cos_sin = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
        heads = self._spec.attention_heads
        return cos_sin, np.array([heads.count + heads.kv_count, 1], np.float32)

    def _embed(self, stack: str, ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
        spec = self._spec
        weights = self._weights
        uses_source_table = stack == "encoder" and not spec.share_embeddings
        table_name = "source_embedding" if uses_source_table else "target_embedding"
        states = weights.matrices[table_name].take(ids)
        if spec.scale_embeddings:
            states *= spec.hidden_size**0.5
        table = weights.arrays.get(f"{stack}.embedding.positions", weights.sinusoids)
        if table is not None:
            states += table[positions]
        return self._norm(f"{stack}.embedding", states, states) if spec.embedding_norm else states

    def _feed_forward(self, block: str, states: np.ndarray) -> None:
        inputs = self._block_input(block, states)
        is_gated = self._spec.gated_ffn
        inner = self._linear(block, "gate" if is_gated else "up", inputs)
        self._queue("Activate", inner, self._weights.activation, inner)
        if is_gated:
            self._queue("Gate", self._linear(block, "up", inputs), inner)
        self._add_to_residual(block, "down", inner, states)

    def _block_input(self, block: str, states: np.ndarray) -> np.ndarray:
        """Return the input of a block, which a pre-norm model normalises first."""
        if self._spec.norm_position == "post":
            return states
        return self._norm(block, states, self._buffer("block_input", *states.shape))

    def _add_to_residual(
        self, block: str, projection: str, inner: np.ndarray, states: np.ndarray
    ) -> None:
        """Add the projection of `inner` to `states` in place. Normalise the sum if post-norm."""
        self._linear(block, projection, inner, states, _ACCUMULATE)
        if self._spec.norm_position == "post":
            self._norm(block, states, states)

    def _norm(self, block: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        arrays = self._weights.arrays
        gamma = arrays[f"{block}.norm.gamma"]
        beta = arrays.get(f"{block}.norm.beta", ABSENT)
        return self._queue("Norm", x, gamma, beta, self._weights.epsilon, y)

    def _linear(
        self,
        block: str,
        name: str,
        x: np.ndarray,
        y: np.ndarray | None = None,
        y_factor: np.ndarray = _OVERWRITE,
    ) -> np.ndarray:
        matrix = self._weights.matrices[f"{block}.{name}"]
        bias = self._weights.arrays.get(f"{block}.{name}.bias", ABSENT)
        y = self._buffer(name, len(x), matrix.rows) if y is None else y
        return self._queue("PanelLinear", x, matrix.panels, bias, y_factor, y)

    def _buffer(self, role: str, rows: int, columns: int) -> np.ndarray:
        """Return a scratch array. All layers reuse it, so it stays in the CPU's cache."""
        if (role, rows) not in self._buffers:
            self._buffers[role, rows] = np.empty((rows, columns), np.float32)
        return self._buffers[role, rows]

    def _queue(self, operator: str, *arrays: np.ndarray) -> np.ndarray:
        """Queue one operator call, and return its last argument, which receives the output."""
        self._calls.append((self._library.address(operator), *arrays))
        return arrays[-1]
