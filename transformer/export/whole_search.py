"""Run an export whose graph contains the whole search. This module does not import MindSpore."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from transformer.decoding.arrays import HostArrays
from transformer.decoding.engines.base import Searcher
from transformer.decoding.engines.graph_engine import Graph, pad_sources
from transformer.decoding.fixed_shapes import FixedShapes
from transformer.decoding.jobs import Job, take_turns
from transformer.decoding.options import SearchOptions
from transformer.decoding.scheduler import Scheduler
from transformer.decoding.search.requests import Hypothesis, SearchRequest
from transformer.utils.errors import UserError

_ADVICE = "Use the original model, or export it with --form steps."


class WholeSearchExport(Searcher):
    """The `Searcher` for an export that was made with `--form search`.

    The graph returns only the best hypothesis, and its decoding options are fixed at export.
    """

    max_length_advice = "Export the model again with a larger --max-length."

    def __init__(
        self,
        graph: Graph,
        built_in_options: SearchOptions,
        arrays: HostArrays,
        fixed_shapes: FixedShapes | None,
    ) -> None:
        self._graph = graph
        self._built_in_options = built_in_options
        self._arrays = arrays
        self._fixed_shapes = fixed_shapes

    def unsupported_reason(self, options: SearchOptions, n_best: int) -> str | None:
        """Return a message if the request needs a search other than the one in the graph."""
        for name, value in options:
            built_in = getattr(self._built_in_options, name)
            if value != built_in and name != "batch_size":
                return f"this export fixes {name} at {built_in}, so it cannot be {value}. {_ADVICE}"
        if n_best > 1:
            return f"an export with --form search gives only the best translation. {_ADVICE}"
        return None

    @contextlib.contextmanager
    def scheduler(self) -> Iterator[Scheduler]:
        yield _WholeBatchScheduler(self)

    def search_batch(
        self, requests: Sequence[SearchRequest], options: SearchOptions
    ) -> list[Hypothesis | None]:
        """Run the graph once. Return each request's best hypothesis, or None if it has a NaN."""
        sources = [request.source for request in requests]
        rows = len(sources)
        length = max(map(len, sources))
        if self._fixed_shapes:
            rows = self._fixed_shapes.padded_rows(rows, options.batch_size)
            length = self._fixed_shapes.padded_length(length)
        inputs = pad_sources(sources, rows, length, has_encoder=not options.prompt_window)
        outputs = self._graph(*map(self._arrays.from_numpy, inputs))
        ids, lengths, scores, log_probs = (
            self._arrays.to_numpy(output)[: len(sources)] for output in outputs
        )
        has_failed = np.isnan([scores, log_probs]).any(axis=0) | (lengths == 0)
        return [
            None
            if has_failed[row]
            else Hypothesis(
                ids[row, : lengths[row]].tolist(), float(log_probs[row]), float(scores[row])
            )
            for row in range(len(sources))
        ]


class _WholeBatchScheduler(Scheduler):
    """Searches one whole batch in each step, with sentences from each job in turn."""

    def __init__(self, export: WholeSearchExport) -> None:
        super().__init__()
        self._export = export

    def add(self, job: Job) -> None:
        if any(sentence.request.prefix for sentence in job.sentences):
            job.error = UserError(f"an export with --form search takes no target prefix. {_ADVICE}")
        super().add(job)

    def _advance(self) -> int:
        options = self.jobs[0].options
        turns = take_turns(self.jobs, options.batch_size)
        sentences = [job.waiting.popleft() for job in turns]
        requests = [sentence.request for sentence in sentences]
        results = self._export.search_batch(requests, options)
        for job, sentence, hypothesis in zip(turns, sentences, results):
            if hypothesis is None:
                job.error = FloatingPointError("the model's output is not a number (NaN)")
            else:
                sentence.finished = [hypothesis]
                sentence.is_complete = True
        return len(sentences)

    def _release(self, job: Job) -> None:
        job.waiting.clear()
