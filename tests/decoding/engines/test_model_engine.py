"""The paged engine for MindSpore, on a CPU, against the C++ engine."""

import numpy as np
import pytest

from tests.decoding.paged_cases import (
    SOURCES,
    assert_matches_the_cpu,
    paged_search_options,
    search_with_set_backs,
)
from tests.kernels.cases import VARIANTS, variant
from transformer.decoding.engines.cpu_engine import CpuEngine
from transformer.decoding.engines.model_engine import ModelEngine
from transformer.decoding.runner import NewSentence
from transformer.decoding.search.batching import search
from transformer.model.transformer import Transformer
from transformer.runtime.backend import Backend

pytestmark = pytest.mark.slow


def first_step(engine, sources):
    """Return the result of the first step for sentences that have one row each."""
    rows = np.arange(len(sources))
    with engine.runner() as runner:
        for row, source in enumerate(sources):
            runner.add(NewSentence(source, rows[row : row + 1], {row: ()}, len(rows)))
            runner.queue_prefill(rows[row : row + 1], budget=9999)
        runner.prefill()
        result = runner.step(rows, np.full(len(rows), 2, np.int32), 5, rows[-2:])
        for row in rows:
            runner.free(rows[row : row + 1])
    return result


@pytest.mark.parametrize(
    "name",
    [
        name if name == "rotary gpt" else pytest.param(name, marks=pytest.mark.exhaustive)
        for name in VARIANTS
    ],
)
def test_a_search_with_a_set_back_matches_the_cpu_engine(name):
    spec, weights = variant(name, decoder_layers=2)
    engine = ModelEngine(Transformer(spec, Backend(), weights=weights), 2)
    engine.warm_up(4)
    results = search_with_set_backs(engine)
    expected = search(CpuEngine(spec, weights, 2), SOURCES, paged_search_options(spec))
    assert [[found.ids for found in beam] for beam in results] == [
        [found.ids for found in beam] for beam in expected
    ]
    assert_matches_the_cpu(spec, weights, results, 1e-4)


def test_a_sentence_with_nan_harms_neither_its_neighbours_nor_the_next_owner_of_its_blocks():
    spec, weights = variant("bart", encoder_layers=1, decoder_layers=1)
    weights["source_embedding"][7] = np.nan
    engine = ModelEngine(Transformer(spec, Backend(), weights=weights), 2)
    healthy = [[4 + row % 3] * (1 + row % 20) for row in range(600)]  # These need several calls.
    expected = first_step(CpuEngine(spec, weights, 2), healthy)
    result = first_step(engine, [[7] * 40, *healthy])
    assert np.isnan(result.logsumexp[0]) and np.isnan(result.log_probs[0]).all()
    np.testing.assert_allclose(result.logsumexp[1:], expected.logsumexp, atol=1e-4)
    np.testing.assert_allclose(result.distributions, expected.distributions, atol=1e-4)

    engine.limit_cache(20 * engine.bytes_per_block / 2**20)  # The graphs get a second cache.
    assert np.isnan(first_step(engine, [[7] * 40] * 3).logsumexp).all()
    result = first_step(engine, [healthy[0], healthy[19]])
    np.testing.assert_allclose(result.logsumexp, expected.logsumexp[[0, 19]], atol=1e-4)
