"""What the search needs from a model, wherever that model runs. No MindSpore."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

Ids = Sequence[int]  # one sentence, with its end token
SCORE_BATCH = 32


class Candidates(NamedTuple):
    """Next tokens and their log-probabilities, each [sentences, beam, choices], in any order."""

    tokens: np.ndarray
    log_probs: np.ndarray
    logsumexp: np.ndarray | None = None  # [sentences, beam, 1]: what the logits exceed those by


class Engine(Protocol):
    parallel_batches: int  # that it pays to search side by side, each on a thread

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


def likeliest(found: Candidates, count: int) -> Candidates:
    """The best first, and ties to the lower id."""
    tokens, log_probs, logsumexp = found
    if count < tokens.shape[-1]:
        kept = np.argpartition(log_probs, -count, axis=-1)[..., -count:]
        tokens, log_probs = (np.take_along_axis(one, kept, -1) for one in (tokens, log_probs))
    order = np.lexsort((tokens, -log_probs), axis=-1)
    tokens, log_probs = (np.take_along_axis(one, order, -1) for one in (tokens, log_probs))
    return Candidates(tokens, log_probs, logsumexp)


def score_by_steps(
    engine: Engine,
    sources: Sequence[Ids],
    targets: Sequence[Ids],
    bos_id: int,
    batch_size: int = SCORE_BATCH,
) -> list[float]:
    """For an engine that cannot take whole targets."""
    totals = np.zeros(len(sources))
    lengths = np.array([len(target) for target in targets])
    order = np.argsort(lengths, kind="stable")
    for start in range(0, len(order), batch_size):
        pairs = order[start : start + batch_size]
        state = engine.start([sources[pair] for pair in pairs], 1, batch_size)
        tokens = np.full(len(pairs), bos_id)
        for position in range(lengths[pairs].max()):
            (parents,) = np.nonzero(lengths[pairs] > position)
            pairs = pairs[parents]
            found = engine.step(state, tokens[parents, None], parents[:, None], None)
            tokens = np.array([targets[pair][position] for pair in pairs])
            totals[pairs] += found.log_probs[np.arange(len(pairs)), 0, tokens]
        del state  # so that the next batch does not count as one beside it
    return [float(total) for total in totals]
