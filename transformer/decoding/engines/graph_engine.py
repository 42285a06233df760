"""An engine over an encoder graph and a step graph, whatever runs them. No MindSpore."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from transformer.data.packing import round_up
from transformer.decoding.engines.base import SCORE_BATCH, Candidates, Ids, score_by_steps
from transformer.decoding.fixed_shapes import FixedShapes
from transformer.model.spec import ModelSpec

_CACHE_GROWTH = 8  # slots, where shapes are free

Graph = Callable[..., Sequence[Any]]


class HostArrays:
    """What the engine does with tensors between two graphs. These are NumPy's."""

    def put(self, array: np.ndarray) -> Any:
        return array

    def get(self, tensor: Any) -> np.ndarray:
        return np.asarray(tensor)

    def zeros(self, shape: Sequence[int], like: Any) -> Any:
        return np.zeros(shape, like.dtype)

    def take(self, tensor: Any, rows: np.ndarray) -> Any:
        return tensor[rows]

    def join(self, first: Any, second: Any, axis: int) -> Any:
        return np.concatenate((first, second), axis)

    def best(self, log_probs: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
        values = self.get(log_probs)
        tokens = np.argpartition(values, -count, axis=1)[:, -count:]
        return tokens, np.take_along_axis(values, tokens, 1)


@dataclass
class _State:
    source_mask: Any  # [rows, S]
    memory: list[Any]
    cache: list[Any]
    rows: np.ndarray  # for each sentence that is still searched, its row in the tensors
    position: int = 0
    prompt_ends: np.ndarray | None = None  # what the first step takes in place of a start token


def padded_sources(
    sources: Sequence[Ids], rows: int, length: int, has_encoder: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Ids and mask. Prompts are padded on the left."""
    ids, mask = np.zeros((2, rows, length), np.int32)
    mask[:, 0 if has_encoder else -1] = 1  # so that a filler row has a key to see
    for row, source in enumerate(sources):
        columns = slice(len(source)) if has_encoder else slice(length - len(source), None)
        ids[row, columns], mask[row, columns] = source, 1
    return ids, mask


class GraphEngine:
    """With no `sizes` the graphs take any shape, and finished sentences drop out."""

    parallel_batches = 1

    def __init__(
        self,
        encoder: Graph,
        step: Graph,
        spec: ModelSpec,
        bos_id: int,
        arrays: HostArrays,
        sizes: FixedShapes | None = None,
    ) -> None:
        self._encoder, self._step, self._spec, self._bos_id = encoder, step, spec, bos_id
        self._arrays, self._sizes = arrays, sizes

    def start(self, sources: Sequence[Ids], beam: int, batch_size: int) -> _State:
        rows, length, slots, arrays = (
            len(sources),
            max(map(len, sources)),
            _CACHE_GROWTH,
            self._arrays,
        )
        if sizes := self._sizes:
            rows, beam = sizes.rows(rows, batch_size), sizes.width(beam)
            slots = length = sizes.length(length)
        ids, mask = padded_sources(sources, rows, length, self._spec.has_encoder)
        source_mask, searched = arrays.put(mask), np.arange(len(sources))
        encoded = list(self._encoder(arrays.put(ids), source_mask))
        if self._spec.has_encoder:
            shape = (rows * beam, self._spec.attention_heads.kv_count, slots, self._spec.head_size)
            return _State(
                source_mask, encoded, [arrays.zeros(shape, one) for one in encoded], searched
            )
        # All prompts end in one slot, and the first step does that slot again.
        cache = [arrays.take(tensor, np.arange(rows).repeat(beam)) for tensor in encoded]
        return _State(source_mask, [], cache, searched, length - 1, ids[searched, -1:])

    def step(
        self, state: _State, tokens: np.ndarray, parents: np.ndarray, top_k: int | None
    ) -> Candidates:
        beam, arrays = tokens.shape[1], self._arrays
        width = self._sizes.width(beam) if self._sizes else beam
        if state.prompt_ends is not None:
            tokens, state.prompt_ends = state.prompt_ends.repeat(beam, axis=1), None
        state.rows = state.rows[parents[:, 0] // beam]
        cache_rows = state.rows[:, None] * width + parents % beam
        if not self._sizes and len(state.rows) <= 0.75 * state.source_mask.shape[0]:
            self._drop_finished(state)
        if state.position == state.cache[0].shape[2]:
            self._grow(state)
        all_tokens, all_parents = np.zeros((2, state.source_mask.shape[0], width), np.int32)
        all_tokens[state.rows, :beam], all_parents[state.rows, :beam] = tokens, cache_rows
        given = (all_tokens.ravel(), all_parents.ravel(), np.array([state.position], np.int32))
        log_probs, *state.cache, logsumexp = self._step(
            *map(arrays.put, given), state.source_mask, *state.memory, *state.cache
        )
        state.position += 1
        found = (*self._candidates(log_probs, top_k), arrays.get(logsumexp))
        return Candidates(*(one.reshape(*all_tokens.shape, -1)[state.rows, :beam] for one in found))

    def score(self, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[float]:
        largest = self._sizes.batches[-1] if self._sizes and self._sizes.batches else SCORE_BATCH
        return score_by_steps(self, sources, targets, self._bos_id, largest)

    def _candidates(self, log_probs: Any, top_k: int | None) -> tuple[np.ndarray, np.ndarray]:
        if top_k is not None and top_k < self._spec.vocab_size:
            return self._arrays.best(log_probs, top_k)
        values = self._arrays.get(log_probs)
        return np.broadcast_to(np.arange(values.shape[1]), values.shape), values

    def _grow(self, state: _State) -> None:
        needed, arrays = state.position + 1, self._arrays
        slots = self._sizes.length(needed) if self._sizes else round_up(needed, _CACHE_GROWTH)

        def padded(tensor: Any) -> Any:
            rows, heads, length, size = tensor.shape
            return arrays.join(tensor, arrays.zeros((rows, heads, slots - length, size), tensor), 2)

        state.cache = list(map(padded, state.cache))
        if self._sizes:
            state.memory, (rows, length) = list(map(padded, state.memory)), state.source_mask.shape
            # The zeros in a prompt's mask count as the padding before it.
            more = np.full((rows, slots - length), not state.memory, np.int32)
            state.source_mask = arrays.join(state.source_mask, arrays.put(more), 1)

    def _drop_finished(self, state: _State) -> None:
        """The cache shrinks by itself, when the step graph gathers the parents' rows."""
        state.source_mask = self._arrays.take(state.source_mask, state.rows)
        state.memory = [self._arrays.take(tensor, state.rows) for tensor in state.memory]
        state.rows = np.arange(len(state.rows))
