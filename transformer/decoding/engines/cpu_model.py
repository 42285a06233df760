"""The model's forward pass as direct calls of the CPU operators. No MindSpore.

A decoding step is small, and a graph with free shapes spends far longer on launching its operators
than on running them. So this repeats `model/layers.py`, which the tests hold it to. Sentences lie
end to end with no padding, [N, C].
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from transformer.model.positions import (
    alibi_slopes,
    fixed_positions,
    relative_bucket_indices,
    rotary_rates,
)
from transformer.model.spec import ModelSpec
from transformer.runtime import cpu_library
from transformer.runtime.cpu_library import ABSENT

_PANEL = 64  # columns

_REPLACED, _KEPT = np.zeros(1, np.float32), np.ones(1, np.float32)

# Takes a layer's number, its projections, and the array for the mixed values.
Attend = Callable[[int, np.ndarray, np.ndarray], None]


def aligned(*shape: int) -> np.ndarray:
    """Uninitialised, and at the start of a cache line, so that no vector straddles two."""
    memory = np.empty(math.prod(shape) + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][: math.prod(shape)].reshape(shape)


class Panels:
    """A matrix [F, C], kept in the form in which the BLAS multiplies few rows by it fastest."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.rows, width = matrix.shape
        self.panels = aligned(-(-self.rows // _PANEL), width, _PANEL)
        self.panels[-1] = 0
        for panel, first in zip(self.panels, range(0, self.rows, _PANEL)):
            panel[:, : self.rows - first] = matrix[first : first + _PANEL].T

    def take(self, rows: np.ndarray) -> np.ndarray:
        if not 0 <= rows.min() <= rows.max() < self.rows:
            raise IndexError(f"ids go from 0 to {self.rows - 1}")
        return np.ascontiguousarray(self.panels[rows // _PANEL, :, rows % _PANEL])


class UnpackedMatrix:
    """A matrix [F, C] that is multiplied where it lies. This is slower, but needs no copy."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.rows, self.panels = len(matrix), np.ascontiguousarray(matrix, np.float32)

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.panels[rows]


class CpuWeights:
    def __init__(self, spec: ModelSpec, weights: Mapping[str, np.ndarray], packs: bool) -> None:
        self.spec = spec
        self.matrices: dict[str, Panels | UnpackedMatrix] = {}
        self.arrays: dict[str, np.ndarray] = {}
        # The largest first, while there is most room for what reading one needs.
        for name, shape in sorted(spec.weight_shapes().items(), key=lambda one: -math.prod(one[1])):
            if name.endswith("_embedding") or (".layers." in name and len(shape) == 2):
                layout = Panels if packs else UnpackedMatrix
                self.matrices[name.removesuffix(".weight")] = layout(weights[name])
            else:
                self.arrays[name] = np.array(weights[name], np.float32, order="C")
        self.sinusoids = fixed_positions(spec, spec.max_positions)
        self.epsilon = np.array([spec.norm_epsilon], np.float32)
        self.activation = np.array([cpu_library.ACTIVATIONS.index(spec.activation)], np.int32)
        self.logit_shape = np.array(spec.logit_shape, np.float32)
        self.heads = np.array(spec.attention_heads.options, np.float32)

    def bias(self, stack: str, queries: np.ndarray, keys: int) -> np.ndarray:
        """[H, queries, keys], for queries at the given places in their sentence."""
        if not self.spec.biases_attention:
            return ABSENT
        offsets = np.arange(keys) - queries[:, None]
        if self.spec.positions == "alibi":
            return np.asarray(
                -alibi_slopes(self.spec.heads)[:, None, None] * np.abs(offsets), np.float32
            )
        buckets = relative_bucket_indices(self.spec, offsets, stack == "decoder")
        return np.ascontiguousarray(self.arrays[f"{stack}.relative_bias.weight"].T[:, buckets])


class Pass:
    """Operators are only noted, and run together in `finish`. Until then results are unwritten."""

    def __init__(self, weights: CpuWeights, on_one_thread: bool) -> None:
        self._weights, self._spec, self._on_one_thread = weights, weights.spec, on_one_thread
        self._library = cpu_library.library()
        self._calls: list[tuple[Any, ...]] = []
        self._rooms: dict[tuple[str, int], np.ndarray] = {}

    def finish(self) -> None:
        self._library.run(self._calls, self._on_one_thread)
        self._calls.clear()

    def stack(
        self,
        name: str,
        ids: np.ndarray,
        positions: np.ndarray,
        to_self: Attend,
        to_source: Attend | None = None,
    ) -> np.ndarray:
        """The last states of the encoder or the decoder."""
        spec, states = self._spec, self._embed(name, ids, positions)
        context = np.empty((len(ids), spec.heads * spec.head_size), np.float32)
        rotation = self._rotation(positions) if spec.positions == "rotary" else None
        for index in range(getattr(spec, f"{name}_layers")):
            block = f"{name}.layers.{index}.self_attention"
            qkv = self._linear(block, "qkv", self._enter(block, states))
            to_self(index, self._note("Rotate", qkv, *rotation, qkv) if rotation else qkv, context)
            self._leave(block, "output", context, states)
            if to_source:
                block = f"{name}.layers.{index}.cross_attention"
                to_source(index, self._linear(block, "query", self._enter(block, states)), context)
                self._leave(block, "output", context, states)
            self._feed_forward(f"{name}.layers.{index}.feed_forward", states)
        return self._norm(name, states, states) if spec.norm_position == "pre" else states

    def memory(self, encoded: np.ndarray) -> list[np.ndarray]:
        """Each decoder layer's keys and values of the source."""
        blocks = [f"decoder.layers.{at}.cross_attention" for at in range(self._spec.decoder_layers)]
        width = self._weights.matrices[f"{blocks[0]}.kv"].rows
        return [self._linear(one, "kv", encoded, aligned(len(encoded), width)) for one in blocks]

    def attend(
        self,
        own: np.ndarray,
        memory: np.ndarray,
        bias: np.ndarray,
        segments: np.ndarray,
        context: np.ndarray,
    ) -> None:
        self._note(
            "Attention", own, memory, bias, segments, ABSENT, ABSENT, self._weights.heads, context
        )

    def attend_to_cache(
        self,
        own: np.ndarray,
        cache: np.ndarray,
        places: np.ndarray,
        bias: np.ndarray,
        context: np.ndarray,
    ) -> None:
        self._note("CachedAttention", own, cache, places, bias, self._weights.heads, context)

    def log_probs(
        self, states: np.ndarray, tokens: np.ndarray, searches: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Those of `tokens`, int32 [N, K], and the logits' log-sum-exp [N, 1].

        If it `searches`, the tokens are first made the likeliest.
        """
        spec, weights = self._spec, self._weights
        table = weights.matrices["target_embedding" if spec.tie_output else "output_embedding"]
        if spec.scale_output:
            self._note("Gate", np.full_like(states, spec.hidden_size**-0.5), states)
        bias = weights.arrays.get("output_bias", ABSENT)
        options = np.array([table.rows, searches], np.int32)
        totals, found = np.empty((len(tokens), 1), np.float32), np.empty(tokens.shape, np.float32)
        inputs = (states, table.panels, bias, weights.logit_shape, options, tokens)
        return self._note("LogProbabilities", *inputs, totals, found), totals

    def _rotation(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        angles, heads = positions[:, None] * rotary_rates(self._spec), self._spec.attention_heads
        turns = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
        return turns, np.array([heads.count + heads.kv_count, 1], np.float32)

    def _embed(self, stack: str, ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
        spec, weights = self._spec, self._weights
        is_own = stack == "encoder" and not spec.share_embeddings
        states = weights.matrices["source_embedding" if is_own else "target_embedding"].take(ids)
        if spec.scale_embeddings:
            states *= spec.hidden_size**0.5
        table = weights.arrays.get(f"{stack}.embedding.positions", weights.sinusoids)
        if table is not None:
            states += table[positions]
        return self._norm(f"{stack}.embedding", states, states) if spec.embedding_norm else states

    def _feed_forward(self, block: str, states: np.ndarray) -> None:
        entered, is_gated = self._enter(block, states), self._spec.gated_ffn
        inner = self._linear(block, "gate" if is_gated else "up", entered)
        self._note("Activate", inner, self._weights.activation, inner)
        if is_gated:
            self._note("Gate", self._linear(block, "up", entered), inner)
        self._leave(block, "down", inner, states)

    def _enter(self, block: str, states: np.ndarray) -> np.ndarray:
        if self._spec.norm_position == "post":
            return states
        return self._norm(block, states, self._room("entered", *states.shape))

    def _leave(self, block: str, last: str, inner: np.ndarray, states: np.ndarray) -> None:
        self._linear(block, last, inner, states, _KEPT)
        if self._spec.norm_position == "post":
            self._norm(block, states, states)

    def _norm(self, owner: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        arrays = self._weights.arrays
        gamma, beta = arrays[f"{owner}.norm.gamma"], arrays.get(f"{owner}.norm.beta", ABSENT)
        return self._note("Norm", x, gamma, beta, self._weights.epsilon, y)

    def _linear(
        self,
        block: str,
        name: str,
        x: np.ndarray,
        y: np.ndarray | None = None,
        kept: np.ndarray = _REPLACED,
    ) -> np.ndarray:
        matrix = self._weights.matrices[f"{block}.{name}"]
        bias = self._weights.arrays.get(f"{block}.{name}.bias", ABSENT)
        y = self._room(name, len(x), matrix.rows) if y is None else y
        return self._note("PanelLinear", x, matrix.panels, bias, kept, y)

    def _room(self, role: str, rows: int, columns: int) -> np.ndarray:
        """Every layer uses the same arrays, which so stay in the processor's cache."""
        if (role, rows) not in self._rooms:
            self._rooms[role, rows] = np.empty((rows, columns), np.float32)
        return self._rooms[role, rows]

    def _note(self, operator: str, *arrays: np.ndarray) -> np.ndarray:
        self._calls.append((self._library.address(operator), *arrays))
        return arrays[-1]
