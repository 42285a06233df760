"""The interface through which a `Translator` uses a model, and the base class of all engines.

This module does not import MindSpore.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from transformer.decoding.options import SearchOptions
from transformer.decoding.search.beam import beam_search
from transformer.decoding.search.candidates import StepDecoder
from transformer.decoding.search.requests import Hypothesis, Ids, SearchRequest
from transformer.decoding.search.sampling import draw_samples

SCORE_BATCH_SIZE = 32


class Searcher(Protocol):
    """Turns a batch of sources into hypotheses.

    Every `Engine` is a searcher. So is an export whose graph contains the whole search.
    """

    parallel_batches: int  # The number of batches to decode in parallel, each on a thread.
    max_length_advice: str  # A sentence that tells the user how to allow longer outputs.

    def unsupported_reason(self, options: SearchOptions, n_best: int) -> str | None:
        """Return a message for the user if this searcher cannot search with these options."""

    def search_batch(
        self, requests: Sequence[SearchRequest], options: SearchOptions
    ) -> list[list[Hypothesis]]:
        """Return the hypotheses of each request, best first."""

    def as_engine(self) -> Engine | None:
        """Return the engine that can run single steps and score targets, if there is one."""


class Engine(StepDecoder):
    """Runs a model one step at a time, so that beam search and sampling can use the model.

    A subclass implements `start`, `step` and `score`.
    """

    parallel_batches = 1
    max_length_advice = "Raise max_length (--max-length) to allow more."

    @abstractmethod
    def score(self, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[float]:
        """Return the natural log-probability of each target, given its source."""

    def search_batch(
        self, requests: Sequence[SearchRequest], options: SearchOptions
    ) -> list[list[Hypothesis]]:
        """Run sampling or beam search, and return the hypotheses of each request, best first."""
        if options.sample:
            return draw_samples(self, requests, options)
        return beam_search(self, requests, options)

    def unsupported_reason(self, options: SearchOptions, n_best: int) -> str | None:
        """Return why this engine cannot use these options, or None. By default, all can be used."""
        return None

    def as_engine(self) -> Engine:
        return self


def score_by_steps(
    decoder: StepDecoder,
    sources: Sequence[Ids],
    targets: Sequence[Ids],
    bos_id: int,
    batch_size: int = SCORE_BATCH_SIZE,
) -> list[float]:
    """Score the targets token by token, for an engine that cannot read a whole target at once."""
    totals = np.zeros(len(sources))
    lengths = np.array([len(target) for target in targets])
    order = np.argsort(lengths, kind="stable")
    for start in range(0, len(order), batch_size):
        pairs = order[start : start + batch_size]
        state = decoder.start([sources[pair] for pair in pairs], 1, batch_size)
        tokens = np.full(len(pairs), bos_id)
        for position in range(lengths[pairs].max()):
            (parents,) = np.nonzero(lengths[pairs] > position)
            pairs = pairs[parents]
            candidates = decoder.step(state, tokens[parents, None], parents[:, None], None)
            tokens = np.array([targets[pair][position] for pair in pairs])
            totals[pairs] += candidates.log_probs[np.arange(len(pairs)), 0, tokens]
        del state  # Otherwise `CpuEngine` would count this batch as running beside the next batch.
    return [float(total) for total in totals]
