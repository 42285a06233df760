"""Yield the text of a translation while its search runs. This module does not import MindSpore."""

from __future__ import annotations

from collections.abc import Callable, Generator

from transformer.decoding.engines.base import Searcher
from transformer.decoding.jobs import Job
from transformer.decoding.options import SearchOptions
from transformer.decoding.search.requests import SearchRequest
from transformer.text.tokenizers.base import Tokenizer
from transformer.text.tokenizers.incremental import IncrementalDecoder
from transformer.translation.answers import EMPTY_ANSWER, Answer, explain_nan, rank_hypotheses


def stream_translation(
    searcher: Searcher,
    tokenizer: Tokenizer,
    request: SearchRequest | None,
    options: SearchOptions,
    on_answer: Callable[[Answer], None],
) -> Generator[str, None, None]:
    """Return a generator of the pieces of the best translation. None of them is empty.

    If the searcher refuses the request, this call raises the error, and not the first `next`.
    """
    if request is not None:
        # This job only asks whether the request is accepted. It holds no cache afterwards.
        trial = Job([request], options)
        with searcher.scheduler() as scheduler:
            scheduler.add(trial)
        trial.results()

    def generate() -> Generator[str, None, None]:
        if request is None:
            on_answer(EMPTY_ANSWER)
            return
        job = Job([request], options)
        decoder = IncrementalDecoder(tokenizer)
        with searcher.scheduler() as scheduler:
            scheduler.add(job)
            try:
                while not scheduler.step():
                    if piece := decoder.advance(scheduler.settled_ids(job.sentences[0])):
                        yield piece
            except GeneratorExit:
                return  # An engine reuses its cache only if the block ends without an exception.
        with explain_nan():
            (hypotheses,) = job.results()
        answer = rank_hypotheses(tokenizer, request, hypotheses, 1, options)
        on_answer(answer)
        if rest := decoder.finish(answer.translations[0].text):
            yield rest

    return generate()
