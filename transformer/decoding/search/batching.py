"""From sources to hypotheses, batch by batch. No MindSpore.

Every decision about a sentence looks at that sentence alone, so its neighbours cannot change it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from transformer.decoding.engines.base import Engine, Ids
from transformer.decoding.search.beam import search_beams
from transformer.decoding.search.logits_processors import Hypothesis, SearchOptions, SearchRequest
from transformer.decoding.search.sampling import draw_samples
from transformer.export.whole_search import WholeSearch


def search(
    engine: Engine, sources: Sequence[Ids | SearchRequest], options: SearchOptions
) -> list[list[Hypothesis]]:
    """Up to `beam` hypotheses for each source, best first. Sources are batched by length."""
    requests = [
        one if isinstance(one, SearchRequest) else SearchRequest(one, (), at)
        for at, one in enumerate(sources)
    ]
    order = sorted(range(len(requests)), key=lambda index: -len(requests[index].source))
    size, method = options.batch_size, draw_samples if options.sample else search_beams

    def run(start: int) -> list[list[Hypothesis]]:
        batch = [requests[at] for at in order[start : start + size]]
        if isinstance(engine, WholeSearch):
            return engine.search(batch, options)
        return method(engine, batch, options)

    starts = range(0, len(order), size)
    if (at_once := min(engine.parallel_batches, len(starts))) > 1:
        with ThreadPoolExecutor(at_once, "search") as threads:
            batches = list(threads.map(run, starts))
    else:
        batches = list(map(run, starts))
    found = dict(zip(order, itertools.chain(*batches)))
    return [found[index] for index in range(len(requests))]
