"""Run an export whose graph contains the whole search. This module does not import MindSpore."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from transformer.decoding.arrays import HostArrays
from transformer.decoding.engines.graph_engine import Graph, pad_sources
from transformer.decoding.fixed_shapes import FixedShapes
from transformer.decoding.options import SearchOptions
from transformer.decoding.search.requests import Hypothesis, SearchRequest
from transformer.utils.errors import UserError

_ADVICE = "Use the original model, or export it with --form steps."


class WholeSearchExport:
    """The `Searcher` for an export that was made with `--form search`.

    The graph returns only the best hypothesis, and its decoding options are fixed at export.
    """

    parallel_batches = 1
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

    def search_batch(
        self, requests: Sequence[SearchRequest], options: SearchOptions
    ) -> list[list[Hypothesis]]:
        """Run the graph once, and return the single best hypothesis of each request."""
        if any(request.prefix for request in requests):
            raise UserError(f"an export with --form search takes no target prefix. {_ADVICE}")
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
        if np.isnan([scores, log_probs]).any() or not lengths.all():
            raise FloatingPointError("the model's output is not a number (NaN)")
        return [
            [
                Hypothesis(
                    ids[row, : lengths[row]].tolist(), float(log_probs[row]), float(scores[row])
                )
            ]
            for row in range(len(sources))
        ]

    def as_engine(self) -> None:
        """Return None, because the graph cannot run a single step or score a target."""
