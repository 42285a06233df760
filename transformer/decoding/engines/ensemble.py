"""The engine for an ensemble of models. This module does not import MindSpore."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from transformer.decoding.engines.base import Engine, score_by_steps
from transformer.decoding.search.candidates import Candidates, top_candidates
from transformer.decoding.search.requests import Ids


class Ensemble(Engine):
    """Runs several engines together. A token's probability is the mean over those engines."""

    def __init__(self, engines: Sequence[Engine], bos_id: int) -> None:
        self._engines = engines
        self._bos_id = bos_id
        self.parallel_batches = min(engine.parallel_batches for engine in engines)

    def start(self, sources: Sequence[Ids], beam: int, batch_size: int) -> list[Any]:
        return [engine.start(sources, beam, batch_size) for engine in self._engines]

    def step(
        self, state: list[Any], tokens: np.ndarray, parents: np.ndarray, top_k: int | None
    ) -> Candidates:
        results = [
            engine.step(engine_state, tokens, parents, None)
            for engine, engine_state in zip(self._engines, state)
        ]
        stacked = np.stack([result.log_probs for result in results])
        largest = stacked.max(axis=0)
        log_probs = largest + np.log(np.exp(stacked - largest).sum(axis=0)) - math.log(len(results))
        logsumexp = np.array([result.logsumexp for result in results]).mean(axis=0)
        candidates = Candidates(results[0].tokens, log_probs, logsumexp)
        if top_k is None or np.isnan(log_probs).any():  # The search must see any NaN to report it.
            return candidates
        return top_candidates(candidates, top_k)

    def score(self, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[float]:
        return score_by_steps(self, sources, targets, self._bos_id)
