"""Several models as one, whose probabilities are the mean of theirs. No MindSpore."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from transformer.decoding.engines.base import Candidates, Engine, Ids, likeliest, score_by_steps


class Ensemble:
    def __init__(self, engines: Sequence[Engine], bos_id: int) -> None:
        self._engines, self._bos_id = engines, bos_id
        self.parallel_batches = min(engine.parallel_batches for engine in engines)

    def start(self, sources: Sequence[Ids], beam: int, batch_size: int) -> list[Any]:
        return [engine.start(sources, beam, batch_size) for engine in self._engines]

    def step(
        self, state: list[Any], tokens: np.ndarray, parents: np.ndarray, top_k: int | None
    ) -> Candidates:
        each = [
            engine.step(own, tokens, parents, None) for engine, own in zip(self._engines, state)
        ]
        stacked = np.stack([one.log_probs for one in each])
        most = stacked.max(axis=0)
        log_probs = most + np.log(np.exp(stacked - most).sum(axis=0)) - math.log(len(each))
        logsumexp = np.array([one.logsumexp for one in each]).mean(axis=0)
        found = Candidates(each[0].tokens, log_probs, logsumexp)
        return found if top_k is None or np.isnan(log_probs).any() else likeliest(found, top_k)

    def score(self, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[float]:
        return score_by_steps(self, sources, targets, self._bos_id)
