"""A graph that holds the whole search, in an engine's place. No MindSpore."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from transformer.decoding.engines.graph_engine import Graph, HostArrays, padded_sources
from transformer.decoding.fixed_shapes import FixedShapes
from transformer.decoding.search.logits_processors import Hypothesis, SearchOptions, SearchRequest
from transformer.utils.errors import UserError

_WAY_OUT = "Use the model itself, or an export with --form steps."


class WholeSearch:
    parallel_batches = 1

    def __init__(
        self, graph: Graph, options: SearchOptions, arrays: HostArrays, sizes: FixedShapes | None
    ) -> None:
        self._graph, self.options, self._arrays, self._sizes = graph, options, arrays, sizes

    def check(self, options: SearchOptions, n_best: int = 1) -> None:
        own = dataclasses.asdict(self.options)
        for key, value in dataclasses.asdict(options).items():
            if value != own[key] and key != "batch_size":
                raise UserError(
                    f"this export's search has {key} {own[key]}, not {value}. {_WAY_OUT}"
                )
        if n_best > 1:
            self._refuse()

    def search(
        self, requests: Sequence[SearchRequest], options: SearchOptions
    ) -> list[list[Hypothesis]]:
        if any(one.prefix for one in requests):
            self._refuse()
        sources = [one.source for one in requests]
        rows, length = len(sources), max(map(len, sources))
        if self._sizes:
            rows, length = self._sizes.rows(rows, options.batch_size), self._sizes.length(length)
        inputs = padded_sources(sources, rows, length, has_encoder=not options.prompt_window)
        found = self._graph(*map(self._arrays.put, inputs))
        ids, lengths, scores, log_probs = (self._arrays.get(one)[: len(sources)] for one in found)
        if np.isnan([scores, log_probs]).any() or not lengths.all():
            raise FloatingPointError("the model's output is not a number")
        return [
            [Hypothesis(own[:length].tolist(), log_prob, score)]
            for own, length, score, log_prob in zip(
                ids, lengths, scores.tolist(), log_probs.tolist()
            )
        ]

    def _refuse(self, *_: Any) -> NoReturn:
        raise UserError(
            f"this export holds a whole search, and gives only the best translation. {_WAY_OUT}"
        )

    start = step = score = _refuse
