"""The engine for fp32 on a CPU. It compiles nothing, and needs no MindSpore.

Keys and values are only ever appended to the cache. A hypothesis is a list of places in it, so
that reordering the beams, or dropping a finished sentence, moves only those lists.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from transformer.decoding.engines.base import Candidates, Ids
from transformer.decoding.engines.cpu_model import CpuWeights, Pass, aligned
from transformer.model.spec import ModelSpec
from transformer.runtime import cpu_library
from transformer.runtime.cpu_library import ABSENT

_SMALL_MODEL = 100_000_000  # weights
_MOST_BATCHES = 8  # beyond which they would wait for Python's lock
_SCORED_TOKENS = 1024  # at a time, source and target together


class _Sentences(NamedTuple):
    """Sentences laid end to end."""

    ids: np.ndarray
    positions: np.ndarray
    numbers: np.ndarray  # of each token's sentence, from 1
    lengths: np.ndarray

    @classmethod
    def join(cls, sentences: Sequence[Ids]) -> _Sentences:
        lengths = np.array([len(sentence) for sentence in sentences])
        positions = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
        ids = np.array([token for sentence in sentences for token in sentence])
        return cls(ids, positions, np.arange(1, len(lengths) + 1).repeat(lengths), lengths)

    def segments(self, keys: _Sentences, causal: bool) -> np.ndarray:
        return np.concatenate([self.numbers, keys.numbers, [causal]]).astype(np.int32)[None]

    def places(self) -> np.ndarray:
        """[sentences, longest]: where each one's tokens lie, after -1 for those that it lacks."""
        ends = self.lengths.cumsum()[:, None]
        back = np.arange(self.lengths.max(), 0, -1)
        return np.where(back <= self.lengths[:, None], ends - back, -1).astype(np.int32)


@dataclass(eq=False)
class _State:
    """`places`, `source_places` and `positions` have a row for each hypothesis."""

    cache: list[np.ndarray]
    used: int
    places: np.ndarray
    positions: np.ndarray
    memory: list[np.ndarray]
    source_places: np.ndarray
    prompt_ends: np.ndarray | None = None  # what the first step takes in place of a start token
    is_new: bool = True  # then there is a row for each sentence, as its beams are still alike


class CpuEngine:
    def __init__(
        self, spec: ModelSpec, weights: Mapping[str, np.ndarray], bos_id: int, packs: bool = True
    ) -> None:
        """Unless it `packs` a copy of the weights, it reads them where they are."""
        self._weights, self._spec, self._bos_id = CpuWeights(spec, weights, packs), spec, bos_id
        # A small model's operators are too short to share out, and its caches take little room.
        is_small = sum(map(math.prod, spec.weight_shapes().values())) <= _SMALL_MODEL
        self._threads = cpu_library.library().threads
        self.parallel_batches = self._threads if is_small and self._threads <= _MOST_BATCHES else 1
        self._under_way: weakref.WeakSet[_State] = weakref.WeakSet()

    def start(self, sources: Sequence[Ids], beam: int, batch_size: int) -> _State:
        given = _Sentences.join(sources)
        places = given.places()
        state = _State([], 0, places[:, :0], 0 * given.lengths, [], places[:, :0])
        self._under_way.add(state)
        work = self._new_pass()
        if self._spec.has_encoder:
            state.memory = work.memory(self._whole(work, "encoder", given))
            work.finish()
            state.cache, state.source_places = [one[:0] for one in state.memory], places
        else:  # the first step does each prompt's last token again
            self._whole(work, "decoder", given, cache=state.cache)
            state.used, state.prompt_ends = len(given.ids), given.ids[places[:, -1]]
            state.places, state.positions = places[:, :-1], given.lengths - 1
        return state

    def step(
        self, state: _State, tokens: np.ndarray, parents: np.ndarray, top_k: int | None
    ) -> Candidates:
        (sentences, beam), pieces = tokens.shape, self._spec.vocab_size
        if state.is_new:
            rows = parents[:, 0] // beam
            ids = tokens[:, 0] if state.prompt_ends is None else state.prompt_ends[rows]
        else:
            rows, ids = parents.ravel(), tokens.ravel()
        work = self._new_pass()
        states = self._advance(work, state, ids, rows)
        searches = top_k is not None and top_k < pieces
        best = np.empty((len(ids), min(top_k or pieces, pieces)), np.int32)
        if not searches:
            best[:] = np.arange(pieces)
        found = [best, *work.log_probs(states, best, searches)]
        work.finish()
        if state.is_new:
            _select(state, np.arange(sentences).repeat(beam))
            found, state.is_new = [one.repeat(beam, 0) for one in found], False
        return Candidates(*(one.reshape(sentences, beam, -1) for one in found))

    def score(self, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[float]:
        totals: list[float] = []
        first = tokens = 0
        for last, (source, target) in enumerate(zip(sources, targets), start=1):
            tokens += len(source) + len(target)
            if tokens >= _SCORED_TOKENS or last == len(sources):
                totals += self._score_some(sources[first:last], targets[first:last])
                first, tokens = last, 0
        return totals

    def _score_some(self, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[float]:
        labels, has_encoder = _Sentences.join(targets), self._spec.has_encoder
        leads = [[self._bos_id] if has_encoder else source for source in sources]
        read = _Sentences.join([[*lead, *target][:-1] for lead, target in zip(leads, targets)])
        work, source = self._new_pass(), _Sentences.join(sources) if has_encoder else None
        states = self._whole(work, "decoder", read, source)
        work.finish()
        states = states[read.positions >= (read.lengths - labels.lengths).repeat(read.lengths)]
        log_probs, _ = work.log_probs(states, labels.ids.astype(np.int32)[:, None], False)
        work.finish()
        totals = np.bincount(labels.numbers - 1, log_probs[:, 0], len(targets))
        return [float(total) for total in totals]

    def _new_pass(self) -> Pass:
        return Pass(self._weights, on_one_thread=2 * len(self._under_way) > self._threads)

    def _whole(
        self,
        work: Pass,
        stack: str,
        text: _Sentences,
        source: _Sentences | None = None,
        cache: list[np.ndarray] | None = None,
    ) -> np.ndarray:
        """A stack's states for whole sentences. Each layer's keys and values join `cache`."""
        longest = int(text.lengths.max())
        bias = self._weights.bias(stack, np.arange(longest), longest)
        segments = text.segments(text, causal=stack == "decoder")

        def to_self(layer: int, qkv: np.ndarray, context: np.ndarray) -> None:
            if cache is not None:
                work.finish()
                cache.append(qkv[:, context.shape[1] :].copy())
            work.attend(qkv, ABSENT, bias, segments, context)

        if source is None:
            return work.stack(stack, text.ids, text.positions, to_self)
        memory = work.memory(self._whole(work, "encoder", source))
        across = text.segments(source, causal=False)

        def to_source(layer: int, queries: np.ndarray, context: np.ndarray) -> None:
            work.attend(queries, memory[layer], ABSENT, across, context)

        return work.stack(stack, text.ids, text.positions, to_self, to_source)

    def _advance(
        self, work: Pass, state: _State, ids: np.ndarray, parents: np.ndarray
    ) -> np.ndarray:
        _select(state, parents)
        if state.used + len(ids) > len(state.cache[0]):
            _make_room(state, len(ids))
        new = np.arange(state.used, state.used + len(ids), dtype=np.int32)
        state.places = np.concatenate([state.places, new[:, None]], axis=1)
        length = state.places.shape[1]
        bias = self._weights.bias("decoder", np.array([length - 1]), length)

        def to_self(layer: int, qkv: np.ndarray, context: np.ndarray) -> None:
            work.attend_to_cache(qkv, state.cache[layer], state.places, bias, context)

        def to_source(layer: int, queries: np.ndarray, context: np.ndarray) -> None:
            work.attend_to_cache(queries, state.memory[layer], state.source_places, ABSENT, context)

        states = work.stack(
            "decoder", ids, state.positions, to_self, to_source if state.memory else None
        )
        state.used, state.positions = state.used + len(ids), state.positions + 1
        return states


def _select(state: _State, rows: np.ndarray) -> None:
    state.places, state.positions = state.places[rows], state.positions[rows]
    state.source_places = state.source_places[rows]


def _make_room(state: _State, hypotheses: int) -> None:
    """Most beams die soon, so only the rows that a hypothesis still names are moved."""
    live = np.unique(state.places[state.places >= 0])
    for layer, old in enumerate(state.cache):
        state.cache[layer] = aligned(2 * len(live) + 16 * hypotheses, old.shape[1])
        state.cache[layer][: len(live)] = old[live]
    moved = np.searchsorted(live, state.places)
    state.places, state.used = np.where(state.places < 0, -1, moved).astype(np.int32), len(live)
