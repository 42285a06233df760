"""The engine that calls the CPU operators, against the graphs of the same model."""

import numpy as np
import pytest

from tests.helpers import mindseq
from tests.kernels.cases import VARIANTS, search_options, sentences, variant
from transformer.decoding.engines.cpu_engine import CpuEngine
from transformer.decoding.engines.model_engine import ModelEngine
from transformer.decoding.search.batching import search
from transformer.model.transformer import Transformer
from transformer.runtime.backend import Backend

pytestmark = pytest.mark.usefixtures("three_threads")


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_the_search_and_the_scorer_agree_with_the_portable_training_graph(name):
    spec, weights = variant(name)
    engine, sources = CpuEngine(spec, weights, 2), sentences(9)
    found = search(engine, sources, search_options(spec))
    alone = search(engine, sources, search_options(spec, batch_size=1))
    assert [[one.ids for one in best] for best in found] == [
        [one.ids for one in best] for best in alone
    ]
    given, outputs, log_probs = zip(
        *((source, one.ids, one.log_prob) for source, best in zip(sources, found) for one in best)
    )
    assert max(map(len, outputs)) > 20  # so the cache has been compacted
    expected = ModelEngine(Transformer(spec, Backend(), weights=weights), 2).score(given, outputs)
    assert log_probs == pytest.approx(expected, abs=2e-3)
    assert engine.score(given, outputs) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("name", VARIANTS)
def test_weights_that_are_read_in_place_give_the_scores_of_packed_ones(name):
    packed, in_place = (CpuEngine(*variant(name), 2, packs) for packs in (True, False))
    pairs = (sentences(9), sentences(9)[::-1])
    assert in_place.score(*pairs) == pytest.approx(packed.score(*pairs), abs=1e-3)


@pytest.mark.parametrize("count", [1, 5, 130])
def test_the_best_few_are_the_best_of_all(count):
    engine, sources = CpuEngine(*variant("plain"), 2), sentences(3)
    start, parents = np.full((3, 1), 2), np.arange(3)[:, None]
    every, few = (
        engine.step(engine.start(sources, 1, 3), start, parents, k) for k in (None, count)
    )
    np.testing.assert_allclose(np.exp(every.log_probs).sum(2), 1, 1e-5)
    np.testing.assert_array_equal(few.tokens, np.argsort(-every.log_probs)[..., :count])
    np.testing.assert_allclose(
        few.log_probs, np.take_along_axis(every.log_probs, few.tokens, 2), 1e-5
    )


@pytest.mark.parametrize("poison", [np.inf, np.nan])
@pytest.mark.parametrize("weight", ["output_bias", "encoder.layers.0.feed_forward.up.bias"])
def test_an_overflow_is_seen(weight, poison):
    spec, weights = variant("bart")
    weights[weight][-1] = poison
    with pytest.raises(FloatingPointError):
        search(CpuEngine(spec, weights, 2), sentences(2), search_options(spec))


def test_translating_does_not_load_mindspore(trained_run):
    done = mindseq("translate", "--model", trained_run, stdin=b"one", PYTHONPROFILEIMPORTTIME="1")
    assert done.returncode == 0 and "numpy" in done.stderr and "mindspore" not in done.stderr
