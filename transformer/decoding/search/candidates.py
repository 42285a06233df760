"""The next-token candidates that a search gets from a model at each step.

This module does not import MindSpore.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from transformer.decoding.search.requests import Ids


class Candidates(NamedTuple):
    """Possible next tokens and their log-probabilities, in any order."""

    tokens: np.ndarray  # [sentences, beam, choices]
    log_probs: np.ndarray  # [sentences, beam, choices]
    logsumexp: np.ndarray | None = None  # [sentences, beam, 1]; logits = log_probs + logsumexp


class StepDecoder(ABC):
    """The two calls that beam search and sampling need from a model."""

    @abstractmethod
    def start(self, sources: Sequence[Ids], beam: int, batch_size: int) -> Any:
        """Encode at most `batch_size` sources, and return the state that `step` advances."""

    @abstractmethod
    def step(
        self, state: Any, tokens: np.ndarray, parents: np.ndarray, top_k: int | None
    ) -> Candidates:
        """Append `tokens` to the hypotheses `parents`, and return candidates for the next token.

        `tokens` and `parents` are [sentences, beam]. A parent is an index into the hypotheses of
        the previous step: `sentence * beam + beam_index`. A sentence is finished when none of its
        hypotheses is a parent. With `top_k`, only the most likely tokens are returned. Without
        it, the whole vocabulary is returned in the order of the ids.
        """


def top_candidates(candidates: Candidates, count: int) -> Candidates:
    """Return the `count` most likely candidates, best first. In a tie, the lower id comes first."""
    if count < candidates.tokens.shape[-1]:
        unsorted_top = np.argpartition(candidates.log_probs, -count, axis=-1)[..., -count:]
        candidates = take_candidates(candidates, unsorted_top)
    order = np.lexsort((candidates.tokens, -candidates.log_probs), axis=-1)
    return take_candidates(candidates, order)


def take_candidates(candidates: Candidates, indices: np.ndarray) -> Candidates:
    """Return the candidates that `indices` [sentences, beam, count] select from the last axis."""
    return Candidates(
        np.take_along_axis(candidates.tokens, indices, -1),
        np.take_along_axis(candidates.log_probs, indices, -1),
        candidates.logsumexp,
    )
