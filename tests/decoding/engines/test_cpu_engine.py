"""Compare the engine that calls the CPU operators with the graphs of the same model."""

import numpy as np
import pytest

from tests.helpers import mindseq
from tests.kernels.cases import VARIANTS, search_options, sentences, variant
from transformer import UserError
from transformer.decoding.engines.cpu_engine import CpuEngine
from transformer.decoding.engines.model_engine import ModelEngine
from transformer.decoding.runner import NewSentence
from transformer.decoding.search.batching import search
from transformer.model.transformer import Transformer
from transformer.runtime.backend import Backend

pytestmark = pytest.mark.usefixtures("three_threads")


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_the_search_and_the_scorer_agree_with_the_portable_training_graph(name):
    spec, weights = variant(name)
    engine = CpuEngine(spec, weights, 2)
    sources = sentences(9)
    batched = search(engine, sources, search_options(spec))
    alone = search(engine, sources, search_options(spec, batch_size=1))
    assert [[hypothesis.ids for hypothesis in hypotheses] for hypotheses in batched] == [
        [hypothesis.ids for hypothesis in hypotheses] for hypotheses in alone
    ]
    repeated_sources, outputs, log_probs = zip(
        *(
            (source, hypothesis.ids, hypothesis.log_prob)
            for source, hypotheses in zip(sources, batched)
            for hypothesis in hypotheses
        )
    )
    assert max(map(len, outputs)) > 20
    expected = ModelEngine(Transformer(spec, Backend(), weights=weights), 2).score(
        repeated_sources, outputs
    )
    assert log_probs == pytest.approx(expected, abs=2e-3)
    assert engine.score(repeated_sources, outputs) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("name", VARIANTS)
def test_weights_that_are_read_in_place_give_the_scores_of_packed_ones(name):
    packed, in_place = (CpuEngine(*variant(name), 2, kind) for kind in ("fp32", "unpacked"))
    pairs = (sentences(9), sentences(9)[::-1])
    assert in_place.score(*pairs) == pytest.approx(packed.score(*pairs), abs=1e-3)


@pytest.mark.parametrize("name", ["t5", "alibi", "rotary gpt"])
def test_a_long_sequence_gets_the_scores_of_one_token_at_a_time(name):
    # Long sequences use matrix products in the attention, and single steps do not.
    spec, weights = variant(name, max_positions=400)
    engine = CpuEngine(spec, weights, 2)
    sources = [[5, 6, 7], list(range(4, 121))]
    options = search_options(spec, beam=1, min_length=150, max_length=150)
    outputs = [best for (best,) in search(engine, sources, options)]
    scores = engine.score(sources, [output.ids for output in outputs])
    assert scores == pytest.approx([output.log_prob for output in outputs], abs=5e-3)


@pytest.mark.parametrize("weight_type", ["fp32", "int8"])
@pytest.mark.parametrize("count", [1, 5, 128])
def test_top_k_returns_the_most_likely_tokens_of_the_vocabulary(count, weight_type):
    engine = CpuEngine(*variant("plain", 9001), 2, weight_type)
    rows = np.arange(3)
    with engine.runner() as runner:
        for row, source in enumerate(sentences(3)):
            runner.add(NewSentence(source, rows[row : row + 1], {row: ()}, 3))
            runner.queue_prefill(rows[row : row + 1], budget=9999)
        runner.prefill()
        result = runner.step(rows, np.full(3, 2, np.int32), count, rows)
    np.testing.assert_allclose(np.exp(result.distributions).sum(1), 1, 1e-5)
    expected = np.argsort(-result.distributions, kind="stable")[:, :count]
    best = np.take_along_axis(result.distributions, expected, 1)
    np.testing.assert_array_equal(result.log_probs, best)
    np.testing.assert_array_equal(np.take_along_axis(result.distributions, result.tokens, 1), best)


@pytest.mark.parametrize("weight_type", ["fp32", "int8"])
@pytest.mark.parametrize("bad_value", [np.inf, np.nan])
@pytest.mark.parametrize("weight", ["output_bias", "encoder.layers.0.feed_forward.up.bias"])
def test_a_weight_that_is_not_finite_raises_an_error(weight, bad_value, weight_type):
    spec, weights = variant("bart")
    weights[weight][-1] = bad_value
    with pytest.raises(FloatingPointError):
        search(CpuEngine(spec, weights, 2, weight_type), sentences(2), search_options(spec))


def test_translating_does_not_load_mindspore(trained_run):
    process = mindseq(
        "translate", "--model", trained_run, stdin=b"one", PYTHONPROFILEIMPORTTIME="1"
    )
    assert (
        process.returncode == 0 and "numpy" in process.stderr and "mindspore" not in process.stderr
    )


@pytest.mark.parametrize("name", ["plain", "gpt"])
def test_a_source_without_tokens_is_refused(name):
    with pytest.raises(UserError, match="no tokens"):
        CpuEngine(*variant(name), 2).score([[], [5]], [[7, 8], [9]])
