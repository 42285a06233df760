"""What the search needs from a model, wherever that model runs. No MindSpore."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

Ids = Sequence[int]  # one sentence, with its end token


class Candidates(NamedTuple):
    """Next tokens and their log-probabilities, each [sentences, beam, choices], in any order."""

    tokens: np.ndarray
    log_probs: np.ndarray


class Engine(Protocol):
    batches_at_once: int  # that it pays to search side by side, each on a thread

    def start(self, sources: Sequence[Ids], beam: int, batch_size: int) -> Any:
        """Encode at most `batch_size` sources, and return the state that `step` advances."""

    def step(
        self, state: Any, tokens: np.ndarray, parents: np.ndarray, top_k: int | None
    ) -> Candidates:
        """Append `tokens` to the hypotheses `parents`; both are [sentences, beam].

        A parent is `sentence * beam + place` as of the step before. A sentence that no parent
        names is finished. With `top_k` only the likeliest tokens come back, otherwise all in order.
        """

    def score(self, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[float]:
        """The natural log-probability of each target."""
