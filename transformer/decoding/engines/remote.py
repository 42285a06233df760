"""An engine whose model is on other ranks, and the part that runs its calls on each of them.

One process keeps the scheduler, the search and the block tables. The ranks that split the model
only repeat its calls, so they never disagree about the next step. This module does not import
MindSpore.
"""

from __future__ import annotations

import itertools
import json
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from transformer.decoding.engines.paged import PagedEngine
from transformer.decoding.paged_batch import BlockCopies, NextTokens, PagedBatch
from transformer.decoding.search.requests import Ids
from transformer.model.spec import ModelSpec

_LENGTH_BYTES = 8


class Message(NamedTuple):
    """A call or its result. `fields` holds only what JSON can hold."""

    fields: dict[str, Any]
    arrays: Sequence[np.ndarray] = ()

    def to_bytes(self) -> bytes:
        """Return the length of a JSON header, that header, and the values of each array."""
        shapes = [(array.dtype.str, array.shape) for array in self.arrays]
        header = json.dumps([self.fields, shapes]).encode()
        length = len(header).to_bytes(_LENGTH_BYTES, "little")
        return b"".join([length, header, *(array.tobytes() for array in self.arrays)])

    @classmethod
    def from_bytes(cls, content: bytes) -> Message:
        offset = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
        fields, shapes = json.loads(content[_LENGTH_BYTES:offset])
        arrays = []
        for dtype, shape in shapes:
            values = np.frombuffer(content, dtype, int(np.prod(shape)), offset)
            arrays.append(values.reshape(shape).copy())  # The copy is aligned and writable.
            offset += values.nbytes
        return cls(fields, arrays)


class _RemoteCache:
    """Stands for the cache that has this number on each rank."""

    def __init__(self, number: int) -> None:
        self.number = number


class RemoteEngine(PagedEngine):
    """Passes each call to `call_ranks`, one call at a time.

    `call_ranks` must give the message to an `EngineWorker` on every rank, and return the result of
    one of them. `cache_layout` is the attribute of that name of such a worker.
    """

    def __init__(
        self,
        spec: ModelSpec,
        bos_id: int,
        cache_layout: Sequence[int],
        call_ranks: Callable[[Message], Message],
    ) -> None:
        block_size, bytes_per_block = cache_layout
        super().__init__(spec, bos_id, block_size, bytes_per_value=0)
        self.bytes_per_block = bytes_per_block  # Only the ranks know their precision and heads.
        self._call_ranks = call_ranks
        self._cache_numbers = itertools.count()
        # The garbage collector may run in the middle of a call, so the next call frees these.
        self._unused_caches: deque[int] = deque()
        self._lock = threading.Lock()

    def new_cache(self, block_count: int) -> _RemoteCache:
        cache = _RemoteCache(next(self._cache_numbers))
        weakref.finalize(cache, self._unused_caches.append, cache.number)
        self._call("new_cache", cache=cache.number, block_count=block_count)
        return cache

    def encode(self, cache: _RemoteCache, batch: PagedBatch) -> None:
        self._call("encode", *_batch_arrays(batch), cache=cache.number)

    def prefill(self, cache: _RemoteCache, batch: PagedBatch) -> None:
        self._call("prefill", *_batch_arrays(batch), cache=cache.number)

    def decode(
        self,
        cache: _RemoteCache,
        batch: PagedBatch,
        copies: BlockCopies,
        top_k: int,
        distribution_rows: np.ndarray,
    ) -> NextTokens:
        arrays = (distribution_rows, *copies, *_batch_arrays(batch))
        return NextTokens(*self._call("decode", *arrays, cache=cache.number, top_k=int(top_k)))

    def token_log_probs(self, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[np.ndarray]:
        sequences = [np.array(ids, np.int32) for ids in (*sources, *targets)]
        return list(self._call("token_log_probs", *sequences))

    def warm_up(self, rows: int) -> None:
        with self.runner() as runner:
            self._call("warm_up", cache=runner.cache.number, rows=int(rows))

    def _call(self, method: str, *arrays: np.ndarray, **fields: int) -> Sequence[np.ndarray]:
        with self._lock:
            unused = [self._unused_caches.popleft() for _ in range(len(self._unused_caches))]
            call = Message({"method": method, "unused_caches": unused, **fields}, arrays)
            return self._call_ranks(call).arrays


class EngineWorker:
    """Runs the calls of a `RemoteEngine` on this rank's engine, and keeps their caches."""

    def __init__(self, engine: PagedEngine) -> None:
        self.cache_layout = (engine.block_size, engine.bytes_per_block)
        self._engine = engine
        self._caches: dict[int, Any] = {}

    def __call__(self, call: Message) -> Message:
        for number in call.fields["unused_caches"]:
            self._caches.pop(number, None)
        return Message({}, self._run(call.fields, call.arrays))

    def _run(self, fields: dict[str, Any], arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        engine, method = self._engine, fields["method"]
        if method == "token_log_probs":
            sequences, count = [array.tolist() for array in arrays], len(arrays) // 2
            return engine.token_log_probs(sequences[:count], sequences[count:])
        if method == "new_cache":
            self._caches[fields["cache"]] = engine.new_cache(fields["block_count"])
            return ()
        cache = self._caches[fields["cache"]]
        if method == "decode":
            batch, copies = PagedBatch(*arrays[3:]), BlockCopies(*arrays[1:3])
            return engine.decode(cache, batch, copies, fields["top_k"], arrays[0])
        if method == "warm_up":
            engine.compile_graphs(cache, fields["rows"])
        else:
            {"encode": engine.encode, "prefill": engine.prefill}[method](cache, PagedBatch(*arrays))
        return ()


def _batch_arrays(batch: PagedBatch) -> list[np.ndarray]:
    """Return the arrays of a batch. Only its last fields can be None, which is their default."""
    return [array for array in batch if array is not None]
