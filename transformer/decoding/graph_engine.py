"""An engine over an encoder graph and a step graph. The cache stays on the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from mindspore import Tensor, nn, ops

from transformer.data.packing import round_up
from transformer.decoding.engine import Candidates, Ids, score_by_steps
from transformer.decoding.signature import signatures
from transformer.model.spec import ModelSpec
from transformer.runtime.device import current_chip, zeros

_CACHE_GROWTH = 8  # slots, where shapes are free
_SHORTEST_FIXED_LENGTH = 32


def fixed_length(length: int) -> int:
    """The next of the few lengths that are compiled: 32, 64, 128..."""
    return max(_SHORTEST_FIXED_LENGTH, 1 << (length - 1).bit_length())


@dataclass
class _State:
    source_mask: Tensor  # [rows, S]
    memory: list[Tensor]
    cache: list[Tensor]
    rows: np.ndarray  # for each sentence that is still searched, its row in the tensors
    position: int = 0
    prompt_ends: np.ndarray | None = None  # what the first step takes in place of a start token


class GraphEngine:
    """On a CPU each graph is compiled once, for any shape, and finished sentences drop out.

    On an NPU each shape compiles anew. There a batch is always `batch_size` rows, and source and
    cache share one `fixed_length`, so a few shapes serve every input.
    """

    batches_at_once = 1

    def __init__(
        self, encoder: nn.Cell, step: nn.Cell, spec: ModelSpec, precision: str, bos_id: int
    ) -> None:
        self._encoder, self._step, self._spec, self._bos_id = encoder, step, spec, bos_id
        self._fixed_shapes = current_chip().is_ascend
        if not self._fixed_shapes:
            for graph, signature in zip((encoder, step), signatures(spec, precision).values()):
                graph.set_inputs(*signature.placeholders())

    def start(self, sources: Sequence[Ids], beam: int, batch_size: int) -> _State:
        rows, length, slots = len(sources), max(map(len, sources)), _CACHE_GROWTH
        if self._fixed_shapes:
            rows, length, slots = batch_size, fixed_length(length), fixed_length(length)
        ids, mask = np.zeros((2, rows, length), np.int32)
        has_encoder = self._spec.has_encoder
        mask[:, 0 if has_encoder else -1] = 1  # so that a filler row has a key to see
        for row, source in enumerate(sources):
            columns = slice(len(source)) if has_encoder else slice(length - len(source), None)
            ids[row, columns], mask[row, columns] = source, 1
        source_mask, searched = Tensor(mask), np.arange(len(sources))
        encoded = list(self._encoder(Tensor(ids), source_mask))
        if has_encoder:
            shape = (rows * beam, self._spec.attention_heads.of_keys, slots, self._spec.head_size)
            cache = [zeros(shape, tensor.dtype) for tensor in encoded]
            return _State(source_mask, encoded, cache, searched)
        # All prompts end in one slot, and the first step does that slot again.
        beams = Tensor(np.arange(rows, dtype=np.int32).repeat(beam))
        cache = [ops.gather(tensor, beams, 0) for tensor in encoded]
        return _State(source_mask, [], cache, searched, length - 1, ids[searched, -1:])

    def step(
        self, state: _State, tokens: np.ndarray, parents: np.ndarray, top_k: int | None
    ) -> Candidates:
        beam = tokens.shape[1]
        if state.prompt_ends is not None:
            tokens, state.prompt_ends = state.prompt_ends.repeat(beam, axis=1), None
        state.rows = state.rows[parents[:, 0] // beam]
        cache_rows = state.rows[:, None] * beam + parents % beam
        if not self._fixed_shapes and len(state.rows) <= 0.75 * state.source_mask.shape[0]:
            _drop_finished(state)
        if state.position == state.cache[0].shape[2]:
            self._grow(state)
        all_tokens, all_parents = np.zeros((2, state.source_mask.shape[0], beam), np.int32)
        all_tokens[state.rows], all_parents[state.rows] = tokens, cache_rows
        log_probs, *others = self._step(
            Tensor(all_tokens.ravel()),
            Tensor(all_parents.ravel()),
            Tensor(np.array([state.position], np.int32)),
            state.source_mask,
            *state.memory,
            *state.cache,
        )
        state.position += 1
        # An export of an earlier release lacks the last output.
        state.cache, log_totals = others[: len(state.cache)], others[len(state.cache) :]
        found = (*self._candidates(log_probs, top_k)[:2], *(one.asnumpy() for one in log_totals))
        return Candidates(*(one.reshape(*all_tokens.shape, -1)[state.rows] for one in found))

    def score(self, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[float]:
        return score_by_steps(self, sources, targets, self._bos_id)

    def _candidates(self, log_probs: Tensor, top_k: int | None) -> Candidates:
        if top_k is None or top_k >= self._spec.vocab_size:
            values = log_probs.asnumpy()
            return Candidates(np.broadcast_to(np.arange(values.shape[1]), values.shape), values)
        if self._fixed_shapes:  # only the few best cross from the device
            best, tokens = ops.topk(log_probs, top_k)
            return Candidates(tokens.asnumpy(), best.asnumpy())
        values = log_probs.asnumpy()
        tokens = np.argpartition(values, -top_k, axis=1)[:, -top_k:]
        return Candidates(tokens, np.take_along_axis(values, tokens, 1))

    def _grow(self, state: _State) -> None:
        needed = state.position + 1
        slots = fixed_length(needed) if self._fixed_shapes else round_up(needed, _CACHE_GROWTH)
        state.cache = [_padded(tensor, 2, slots) for tensor in state.cache]
        if self._fixed_shapes and state.memory:
            state.memory = [_padded(tensor, 2, slots) for tensor in state.memory]
            state.source_mask = _padded(state.source_mask, 1, slots)


def _drop_finished(state: _State) -> None:
    """The cache shrinks by itself, when the step graph gathers the parents' rows."""
    rows = Tensor(state.rows.astype(np.int32))
    state.source_mask = ops.gather(state.source_mask, rows, 0)
    state.memory = [ops.gather(tensor, rows, 0) for tensor in state.memory]
    state.rows = np.arange(len(state.rows))


def _padded(tensor: Tensor, axis: int, size: int) -> Tensor:
    shape = list(tensor.shape)
    shape[axis] = size - shape[axis]
    return ops.concat((tensor, zeros(shape, tensor.dtype)), axis)
