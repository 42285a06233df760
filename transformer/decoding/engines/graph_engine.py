"""The engine that calls an encoder graph and a step graph, on any runtime.

This module does not import MindSpore.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from transformer.decoding.arrays import HostArrays
from transformer.decoding.engines.closed_batch import ClosedBatchEngine, StepOutput
from transformer.decoding.fixed_shapes import FixedShapes
from transformer.decoding.kv_cache import PaddedKVCache
from transformer.decoding.search.requests import Ids
from transformer.model.spec import ModelSpec

Graph = Callable[..., Sequence[Any]]


@dataclass
class _BatchState:
    """The state of one batch between two steps."""

    cache: PaddedKVCache
    # The first step of a decoder-only model reads these tokens instead of the start token.
    last_prompt_tokens: np.ndarray | None


def pad_sources(
    sources: Sequence[Ids], rows: int, length: int, has_encoder: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids and the mask, each [rows, length].

    Sources are padded on the right. The prompts of a decoder-only model are padded on the left.
    """
    ids, mask = np.zeros((2, rows, length), np.int32)
    mask[:, 0 if has_encoder else -1] = 1  # A row without a source still needs one visible key.
    for row, source in enumerate(sources):
        columns = slice(len(source)) if has_encoder else slice(length - len(source), None)
        ids[row, columns] = source
        mask[row, columns] = 1
    return ids, mask


class GraphEngine(ClosedBatchEngine):
    """Decodes with the two graphs of a step export, which MindSpore, Lite or ONNX Runtime may run.

    With `fixed_shapes`, every input is padded to one of those shapes. Without them, the graphs
    must accept any shape, and finished sentences are removed from the batch.
    """

    def __init__(
        self,
        encoder_graph: Graph,
        step_graph: Graph,
        spec: ModelSpec,
        bos_id: int,
        arrays: HostArrays,
        fixed_shapes: FixedShapes | None = None,
    ) -> None:
        self._encoder_graph = encoder_graph
        self._step_graph = step_graph
        self._spec = spec
        self.bos_id = bos_id
        self._arrays = arrays
        self._fixed_shapes = fixed_shapes
        if fixed_shapes and fixed_shapes.batches:
            self.score_batch_size = fixed_shapes.batches[-1]

    def start(self, sources: Sequence[Ids], beam: int, batch_size: int) -> _BatchState:
        arrays = self._arrays
        has_encoder = self._spec.has_encoder
        rows = len(sources)
        length = max(map(len, sources))
        if shapes := self._fixed_shapes:
            rows = shapes.padded_rows(rows, batch_size)
            beam = shapes.padded_beam(beam)
            length = shapes.padded_length(length)
        ids, mask = pad_sources(sources, rows, length, has_encoder)
        source_mask = arrays.from_numpy(mask)
        encoder_outputs = list(self._encoder_graph(arrays.from_numpy(ids), source_mask))
        cache = PaddedKVCache(
            encoder_outputs, source_mask, len(sources), beam, has_encoder, arrays, shapes
        )
        return _BatchState(cache, None if has_encoder else ids[: len(sources), -1:])

    def step(
        self, state: _BatchState, tokens: np.ndarray, parents: np.ndarray, top_k: int | None
    ) -> StepOutput:
        cache = state.cache
        beam = tokens.shape[1]
        padded_beam = self._fixed_shapes.padded_beam(beam) if self._fixed_shapes else beam
        if state.last_prompt_tokens is not None:
            tokens = state.last_prompt_tokens.repeat(beam, axis=1)
            state.last_prompt_tokens = None
        parent_rows = cache.prepare_step(parents, padded_beam)
        shape = (cache.source_mask.shape[0], padded_beam)
        padded_tokens, padded_parents = np.zeros((2, *shape), np.int32)
        padded_tokens[cache.live_rows, :beam] = tokens
        padded_parents[cache.live_rows, :beam] = parent_rows
        position = np.array([cache.position], np.int32)
        inputs = (padded_tokens.ravel(), padded_parents.ravel(), position)
        log_probs, *new_self_kv, logsumexp = self._step_graph(
            *map(self._arrays.from_numpy, inputs),
            cache.source_mask,
            *cache.cross_kv,
            *cache.self_kv,
        )
        cache.update(new_self_kv)
        fields = (*self._top_tokens(log_probs, top_k), self._arrays.to_numpy(logsumexp))
        return StepOutput(*(field.reshape(*shape, -1)[cache.live_rows, :beam] for field in fields))

    def _top_tokens(self, log_probs: Any, top_k: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the `top_k` best tokens, or all tokens, and their log-probabilities."""
        if top_k is not None and top_k < self._spec.vocab_size:
            return self._arrays.top_k(log_probs, top_k)
        values = self._arrays.to_numpy(log_probs)
        return np.broadcast_to(np.arange(values.shape[1]), values.shape), values
