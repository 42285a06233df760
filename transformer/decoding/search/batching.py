"""Sort the sources by length, split them into batches, and search each batch.

Every decision about a sentence uses only that sentence, so the rest of its batch cannot change
its result. This module does not import MindSpore.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from transformer.decoding.engines.base import Searcher
from transformer.decoding.options import SearchOptions
from transformer.decoding.search.requests import Hypothesis, Ids, SearchRequest


def search(
    searcher: Searcher, sources: Sequence[Ids | SearchRequest], options: SearchOptions
) -> list[list[Hypothesis]]:
    """Return up to `options.beam` hypotheses for each source, best first."""
    requests = [
        source if isinstance(source, SearchRequest) else SearchRequest(source, line_number=index)
        for index, source in enumerate(sources)
    ]
    order = sorted(range(len(requests)), key=lambda index: -len(requests[index].source))
    batches = [
        [requests[index] for index in order[start : start + options.batch_size]]
        for start in range(0, len(order), options.batch_size)
    ]

    def search_batch(batch: list[SearchRequest]) -> list[list[Hypothesis]]:
        return searcher.search_batch(batch, options)

    thread_count = min(searcher.parallel_batches, len(batches))
    if thread_count > 1:
        with ThreadPoolExecutor(thread_count, "search") as threads:
            results = list(threads.map(search_batch, batches))
    else:
        results = list(map(search_batch, batches))
    hypotheses_by_index = dict(zip(order, itertools.chain(*results)))
    return [hypotheses_by_index[index] for index in range(len(requests))]
