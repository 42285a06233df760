"""The engine for fp32 on a CPU. It compiles no graph, and does not import MindSpore."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from transformer.decoding.engines.base import Engine
from transformer.decoding.engines.cpu_model import CpuWeights, ForwardPass
from transformer.decoding.kv_cache import NO_SLOT, SlotKVCache
from transformer.decoding.search.candidates import Candidates
from transformer.decoding.search.requests import Ids
from transformer.model.spec import ModelSpec
from transformer.runtime import cpu_library
from transformer.runtime.cpu_library import ABSENT

_SMALL_MODEL_PARAMETERS = 100_000_000
_MAX_PARALLEL_BATCHES = 8  # More threads than this would wait for Python's global lock.
_TOKENS_PER_SCORE_BATCH = 1024  # This counts the tokens of both the sources and the targets.


class _PackedSentences(NamedTuple):
    """Sentences that are concatenated without padding."""

    ids: np.ndarray  # [tokens]
    positions: np.ndarray  # [tokens]: the position of each token in its sentence
    segment_ids: np.ndarray  # [tokens]: the number of each token's sentence, counted from 1
    lengths: np.ndarray  # [sentences]

    @classmethod
    def pack(cls, sentences: Sequence[Ids]) -> _PackedSentences:
        lengths = np.array([len(sentence) for sentence in sentences])
        starts = lengths.cumsum() - lengths
        positions = np.arange(lengths.sum()) - starts.repeat(lengths)
        ids = np.array([token for sentence in sentences for token in sentence])
        return cls(ids, positions, np.arange(1, len(lengths) + 1).repeat(lengths), lengths)

    def attention_segments(self, keys: _PackedSentences, causal: bool) -> np.ndarray:
        """Return the attention operator's mask: query segments, key segments and a causal flag."""
        return np.concatenate([self.segment_ids, keys.segment_ids, [causal]]).astype(np.int32)[None]

    def slot_mapping(self) -> np.ndarray:
        """Return each sentence's token indices, [sentences, longest], padded on the left."""
        ends = self.lengths.cumsum()[:, None]
        offsets_from_end = np.arange(self.lengths.max(), 0, -1)
        is_token = offsets_from_end <= self.lengths[:, None]
        return np.where(is_token, ends - offsets_from_end, NO_SLOT).astype(np.int32)


class _BatchState:
    """The state of one batch between two steps. `CpuEngine.start` sets the fields."""

    cache: SlotKVCache
    positions: np.ndarray  # [hypotheses]: the position of the token that the next step reads
    # The first step of a decoder-only model reads these tokens instead of the start token.
    last_prompt_tokens: np.ndarray | None = None
    # The beams of a sentence are identical before the first step, so they share one row.
    is_first_step: bool = True

    def reorder(self, parents: np.ndarray) -> None:
        self.cache.reorder(parents)
        self.positions = self.positions[parents]


class CpuEngine(Engine):
    """Decodes by calling the C++ operators directly.

    With `packs`, the engine copies the weights into the layout that is fastest to multiply.
    Otherwise it reads the weights in place, which is slower but saves memory.
    """

    def __init__(
        self, spec: ModelSpec, weights: Mapping[str, np.ndarray], bos_id: int, packs: bool = True
    ) -> None:
        self._weights = CpuWeights(spec, weights, packs)
        self._spec = spec
        self._bos_id = bos_id
        self._threads = cpu_library.library().threads
        # The operators of a small model are too short to split over threads, and its caches are
        # small. So each thread decodes a separate batch instead.
        is_small = sum(map(math.prod, spec.weight_shapes().values())) <= _SMALL_MODEL_PARAMETERS
        if is_small and self._threads <= _MAX_PARALLEL_BATCHES:
            self.parallel_batches = self._threads
        self._running_batches: weakref.WeakSet[_BatchState] = weakref.WeakSet()

    def start(self, sources: Sequence[Ids], beam: int, batch_size: int) -> _BatchState:
        packed = _PackedSentences.pack(sources)
        slots = packed.slot_mapping()
        state = _BatchState()
        self._running_batches.add(state)  # The batch counts as running during its prefill too.
        forward = self._new_forward_pass()
        if self._spec.has_encoder:
            cross_kv = forward.cross_attention_kv(self._run_stack(forward, "encoder", packed))
            forward.run()
            state.cache = SlotKVCache.for_sources(cross_kv, slots)
            state.positions = np.zeros_like(packed.lengths)
        else:
            prompt_kv: list[np.ndarray] = []
            self._run_stack(forward, "decoder", packed, kv_output=prompt_kv)
            state.cache = SlotKVCache.for_prompts(prompt_kv, slots)
            state.positions = packed.lengths - 1
            state.last_prompt_tokens = packed.ids[slots[:, -1]]
        return state

    def step(
        self, state: _BatchState, tokens: np.ndarray, parents: np.ndarray, top_k: int | None
    ) -> Candidates:
        sentences, beam = tokens.shape
        vocab_size = self._spec.vocab_size
        if state.is_first_step:
            rows = parents[:, 0] // beam
            prompt_tokens = state.last_prompt_tokens
            ids = tokens[:, 0] if prompt_tokens is None else prompt_tokens[rows]
        else:
            rows = parents.ravel()
            ids = tokens.ravel()
        state.reorder(rows)
        forward = self._new_forward_pass()
        hidden_states = self._decode_next_token(forward, state, ids)
        selects_top_k = top_k is not None and top_k < vocab_size
        next_tokens = np.empty((len(ids), min(top_k or vocab_size, vocab_size)), np.int32)
        if not selects_top_k:
            next_tokens[:] = np.arange(vocab_size)
        fields = [next_tokens, *forward.log_probs(hidden_states, next_tokens, selects_top_k)]
        forward.run()
        if state.is_first_step:
            state.reorder(np.arange(sentences).repeat(beam))
            state.is_first_step = False
            fields = [field.repeat(beam, 0) for field in fields]
        return Candidates(*(field.reshape(sentences, beam, -1) for field in fields))

    def score(self, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[float]:
        totals: list[float] = []
        start = 0
        token_count = 0
        for end, (source, target) in enumerate(zip(sources, targets), start=1):
            token_count += len(source) + len(target)
            if token_count >= _TOKENS_PER_SCORE_BATCH or end == len(sources):
                totals += self._score_batch(sources[start:end], targets[start:end])
                start = end
                token_count = 0
        return totals

    def _score_batch(self, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[float]:
        has_encoder = self._spec.has_encoder
        labels = _PackedSentences.pack(targets)
        prompts = [[self._bos_id] if has_encoder else source for source in sources]
        inputs = _PackedSentences.pack(
            [[*prompt, *target][:-1] for prompt, target in zip(prompts, targets)]
        )
        packed_sources = _PackedSentences.pack(sources) if has_encoder else None
        forward = self._new_forward_pass()
        hidden_states = self._run_stack(forward, "decoder", inputs, packed_sources)
        forward.run()
        first_label_positions = (inputs.lengths - labels.lengths).repeat(inputs.lengths)
        hidden_states = hidden_states[inputs.positions >= first_label_positions]
        label_ids = labels.ids.astype(np.int32)[:, None]
        log_probs, _ = forward.log_probs(hidden_states, label_ids, selects_top_k=False)
        forward.run()
        totals = np.bincount(labels.segment_ids - 1, log_probs[:, 0], len(targets))
        return [float(total) for total in totals]

    def _new_forward_pass(self) -> ForwardPass:
        """Return a new `ForwardPass`.

        It uses one thread if the number of running batches is more than half the thread count.
        """
        single_threaded = 2 * len(self._running_batches) > self._threads
        return ForwardPass(self._weights, single_threaded)

    def _run_stack(
        self,
        forward: ForwardPass,
        stack: str,
        inputs: _PackedSentences,
        sources: _PackedSentences | None = None,
        kv_output: list[np.ndarray] | None = None,
    ) -> np.ndarray:
        """Queue the encoder or the decoder on whole sentences, and return its hidden states.

        With `sources`, the encoder runs on them first, and the decoder attends to the result.
        With `kv_output`, the keys and values of each layer are appended to that list.
        """
        longest = int(inputs.lengths.max())
        position_bias = self._weights.position_bias(stack, np.arange(longest), longest)
        segments = inputs.attention_segments(inputs, causal=stack == "decoder")

        def self_attention(layer: int, qkv: np.ndarray, context: np.ndarray) -> None:
            if kv_output is not None:
                forward.run()
                kv_output.append(qkv[:, context.shape[1] :].copy())
            forward.attend(qkv, ABSENT, position_bias, segments, context)

        if sources is None:
            return forward.stack(stack, inputs.ids, inputs.positions, self_attention)
        cross_kv = forward.cross_attention_kv(self._run_stack(forward, "encoder", sources))
        cross_segments = inputs.attention_segments(sources, causal=False)

        def cross_attention(layer: int, queries: np.ndarray, context: np.ndarray) -> None:
            forward.attend(queries, cross_kv[layer], ABSENT, cross_segments, context)

        return forward.stack(stack, inputs.ids, inputs.positions, self_attention, cross_attention)

    def _decode_next_token(
        self, forward: ForwardPass, state: _BatchState, ids: np.ndarray
    ) -> np.ndarray:
        """Queue the decoder on one new token per hypothesis, and return its hidden states."""
        cache = state.cache
        cache.append_slots()
        length = cache.slot_mapping.shape[1]
        position_bias = self._weights.position_bias("decoder", np.array([length - 1]), length)

        def self_attention(layer: int, qkv: np.ndarray, context: np.ndarray) -> None:
            forward.attend_to_cache(
                qkv, cache.self_kv[layer], cache.slot_mapping, position_bias, context
            )

        def cross_attention(layer: int, queries: np.ndarray, context: np.ndarray) -> None:
            forward.attend_to_cache(
                queries, cache.cross_kv[layer], cache.source_slot_mapping, ABSENT, context
            )

        hidden_states = forward.stack(
            "decoder",
            ids,
            state.positions,
            self_attention,
            cross_attention if cache.cross_kv else None,
        )
        state.positions = state.positions + 1
        return hidden_states
