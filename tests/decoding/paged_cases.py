"""A search that uses every part of a paged engine, for the tests on a CPU and on the emulator."""

from unittest import mock

import numpy as np
import pytest

from tests.kernels.cases import search_options, sentences
from transformer.decoding.engines.cpu_engine import CpuEngine
from transformer.decoding.runner import NewSentence
from transformer.decoding.search.batching import search

_CACHE_BLOCKS = 26


def sources_for(spec):
    """Return sources of one and of two blocks. The long ones share their first block."""
    prefix = list(range(10, 28))
    short = sentences(5)
    return [prefix + short[0], prefix + short[1], *short[2:]]


def search_with_set_backs(engine):
    """Run a beam search in a small cache, and check that it needed a prefill."""
    engine.limit_cache((_CACHE_BLOCKS + 0.5) * engine.bytes_per_block / 2**20)
    with mock.patch.object(engine, "prefill", wraps=engine.prefill) as prefill:
        results = search(engine, sources_for(engine.spec), search_options(engine.spec))
    batches = [call.args[1] for call in prefill.call_args_list]
    # A model with an encoder needs a prefill only after a sentence was set back.
    assert batches, "no sentence was set back"
    if not engine.spec.has_encoder:
        assert any(batch.positions[batch.query_starts[:-1]].any() for batch in batches)
    return results


def assert_matches_the_cpu(spec, weights, results, tolerance):
    """Assert that the C++ engine gives each hypothesis the log-probability that the search gave."""
    sources, outputs, log_probs = zip(
        *(
            (source, found.ids, found.log_prob)
            for source, beam in zip(sources_for(spec), results)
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
            runner.prefill()
            steps = [
                runner.step(rows, np.int32([token]), 1, rows).distributions[0, next_token]
                for token, next_token in zip([inputs[-1], *target], target)
            ]
            runner.free(rows)
        totals.append(float(sum(steps)))
    return totals
