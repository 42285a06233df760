"""A search that uses every part of a paged engine, for the tests on a CPU and on the emulator."""

import itertools
from unittest import mock

import numpy as np
import pytest

from tests.kernels.cases import search_options, sentences
from transformer.decoding.engines.cpu_engine import CpuEngine
from transformer.decoding.engines.paged import PagedRunner
from transformer.decoding.runner import NewSentence
from transformer.decoding.search.batching import search

_FULL_AT_STEP = 19  # The outputs then reach into their second block.

_PREFIX = list(range(10, 28))
# The first two sources have two blocks, and share the first of them.
SOURCES = [_PREFIX + source if index < 2 else source for index, source in enumerate(sentences(4))]


def paged_search_options(spec):
    return search_options(spec, beam=2).model_copy(update={"max_length": 24})


def search_with_set_backs(engine):
    """Run a beam search in which the cache seems full once, so that a sentence is set back."""
    answers = itertools.chain([True] * _FULL_AT_STEP, [False], itertools.repeat(True))
    seems_full = mock.patch.object(PagedRunner, "has_room_for_step", side_effect=answers)
    with seems_full, mock.patch.object(engine, "prefill", wraps=engine.prefill) as prefill:
        results = search(engine, SOURCES, paged_search_options(engine.spec))
    batches = [call.args[1] for call in prefill.call_args_list]
    if engine.spec.has_encoder:  # Such a model needs a prefill only after a sentence was set back.
        assert batches
    else:  # A prompt starts after the prefix that it shares.
        assert any(batch.positions[batch.query_starts[:-1]].any() for batch in batches)
    return results


def assert_matches_the_cpu(spec, weights, results, tolerance):
    """Assert that the C++ engine gives each hypothesis the log-probability that the search gave."""
    sources, outputs, log_probs = zip(
        *(
            (source, found.ids, found.log_prob)
            for source, beam in zip(SOURCES, results)
            for found in beam
        )
    )
    assert max(map(len, outputs)) > 20
    expected = CpuEngine(spec, weights, 2).score(sources, outputs)
    assert log_probs == pytest.approx(expected, rel=tolerance)


def score_by_steps(engine, sources, targets):
    """Return the log-probability of each target from decoding steps, one pair at a time."""
    rows = np.zeros(1, int)
    totals = []
    for source, target in zip(sources, targets):
        inputs = [engine.bos_id] if engine.spec.has_encoder else source
        with engine.runner() as runner:
            runner.add(NewSentence(source, rows, {0: tuple(inputs[:-1])}, 1))
            runner.queue_prefill(rows, budget=9999)
            runner.prefill()
            steps = [
                runner.step(rows, np.int32([token]), 1, rows).distributions[0, next_token]
                for token, next_token in zip([inputs[-1], *target], target)
            ]
            runner.free(rows)
        totals.append(float(sum(steps)))
    return totals
