"""Compare sampling with the model's probabilities, and the other options with transformers."""

import collections
import itertools
import json

import numpy as np
import pytest
import sacrebleu
import scipy.stats
import torch

from tests.convert.hub_models import TransformersReference
from tests.decoding.search.test_beam import BOS, EOS, OPTIONS, FakeEngine, next_log_probs
from tests.helpers import mindseq, write_lines
from transformer import Translator, UserError
from transformer.data.sample_task import sample_pairs
from transformer.decoding.engines.ensemble import Ensemble
from transformer.decoding.search.batching import search

SOURCES = [source for source, _ in sample_pairs("test")[:12]]
HIGH_TEMPERATURE = {"temperature": 2.0, "seed": 1, "max_length": 12}


def sampling_probability(ids, temperature, top_k, top_p):
    """Return the probability of sampling `ids`, computed directly from the definitions."""
    probability = 1.0
    for index, token in enumerate(ids):
        probs = np.exp(next_log_probs([7], [BOS, *ids[:index]]) / temperature)
        ranked = [word for word in np.argsort(-probs) if word != BOS][: top_k or None]
        shares = probs[ranked] / probs[ranked].sum()
        kept = [word for rank, word in enumerate(ranked) if shares[:rank].sum() < top_p]
        probability *= probs[token] / probs[kept].sum() if token in kept else 0
    return probability


@pytest.mark.slow
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (2, 3, 1), (1.5, 0, 0.8), (3, 3, 0.6)]
)
def test_sampling_frequencies_fit_the_probabilities(temperature, top_k, top_p):
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    sampling = {"beam": 10, "max_length": 2, "batch_size": 64, "sample": True, "seed": 0}
    options = OPTIONS.model_copy(update={**sampling, **settings})
    results = search(FakeEngine(), [[7]] * 300, options)
    counts = collections.Counter(
        tuple(hypothesis.ids) for samples in results for hypothesis in samples
    )
    all_outputs = [(EOS,), *itertools.product((2, 3, 4), (EOS, 2, 3, 4))]
    expected = {
        ids: 3000 * probability
        for ids in all_outputs
        if (probability := sampling_probability(ids, **settings))
    }
    assert counts.keys() <= expected.keys() and len(counts) > 1
    assert (
        scipy.stats.chisquare([counts[ids] for ids in expected], [*expected.values()]).pvalue
        > 0.001
    )


def test_sampled_first_tokens_fit_the_probabilities_of_a_real_model(translator):
    engine = translator.scoring_engine()
    tokens = [[token] for token in range(translator.card.spec.vocab_size)]
    best = sorted(engine.score([translator.encode("and")] * len(tokens), tokens))[:-7:-1]
    results = translator.translate_n_best(
        ["and"] * 20, 200, max_length=1, temperature=3, top_k=6, seed=2
    )
    counts = collections.Counter(
        round(hypothesis.log_prob, 3) for samples in results for hypothesis in samples
    )
    shares = torch.softmax(torch.tensor(best).double() / 3, 0).numpy()
    assert sorted(counts) == pytest.approx(sorted(best), abs=2e-3)
    assert (
        scipy.stats.chisquare(
            [counts[log_prob] for log_prob in sorted(counts)[::-1]], 4000 * shares
        ).pvalue
        > 0.001
    )


def test_a_seed_fixes_each_lines_samples_whatever_its_batch(translator):
    whole = translator.translate(SOURCES, **HIGH_TEMPERATURE)
    assert translator.translate(SOURCES, batch_size=5, **HIGH_TEMPERATURE) == whole
    assert translator.translate(SOURCES[7:], first_line_number=8, **HIGH_TEMPERATURE) == whole[7:]
    assert translator.translate(SOURCES, **{**HIGH_TEMPERATURE, "seed": 2}) != whole
    assert translator.translate(
        SOURCES, **{**HIGH_TEMPERATURE, "seed": None}
    ) != translator.translate(SOURCES, **{**HIGH_TEMPERATURE, "seed": None})
    assert translator.translate(SOURCES, top_k=1) == translator.translate(SOURCES, beam=1)


def test_mbr_takes_the_sample_of_best_mean_chrf(translator):
    for samples, (best, *_) in zip(
        translator.translate_n_best(SOURCES[:4], 6, **HIGH_TEMPERATURE),
        translator.translate_n_best(SOURCES[:4], 2, samples=6, mbr=True, **HIGH_TEMPERATURE),
    ):
        texts = [hypothesis.text for hypothesis in samples]
        means = [
            np.mean([sacrebleu.sentence_chrf(text, [reference]).score for reference in texts])
            for text in texts
        ]
        assert (best.text, best.score) == (texts[np.argmax(means)], pytest.approx(max(means)))


def test_an_ensemble_takes_the_mean_of_the_probabilities():
    class ShiftedEngine(FakeEngine):
        def start(self, sources, beam, batch_size):
            return super().start([[*source, 5] for source in sources], beam, batch_size)

    ensemble = Ensemble([FakeEngine(), ShiftedEngine()])
    for hypothesis in search(ensemble, [[7]], OPTIONS)[0]:
        steps = [
            np.mean(
                [
                    np.exp(next_log_probs(source, [BOS, *hypothesis.ids[:index]])[token])
                    for source in ([7], [7, 5])
                ]
            )
            for index, token in enumerate(hypothesis.ids)
        ]
        assert hypothesis.log_prob == pytest.approx(np.log(steps).sum())
        assert ensemble.score([[7]], [hypothesis.ids]) == pytest.approx([hypothesis.log_prob])


def test_the_command_line_has_the_same_options(trained_run, translator, tmp_path):
    lines = [*SOURCES[:3], ""]
    prefixes = ["Wir", "", "am Montag um", "x"]
    flags = ["--target-prefixes", write_lines(tmp_path / "starts", [*prefixes, " "]), "--n-best", 2]
    flags += ["--temperature", 2, "--top-p", 0.9, "--seed", 3, "--repetition-penalty", 1.2]
    input_file = write_lines(tmp_path / "input", lines)
    process = mindseq(
        "translate", "--model", trained_run, trained_run, "--input", input_file, *flags
    )
    options = {"temperature": 2, "top_p": 0.9, "seed": 3, "repetition_penalty": 1.2}
    expected = Translator.load([trained_run] * 2).translate_n_best(
        lines, 2, target_prefix=prefixes, **options
    )
    results = [
        [hypothesis["text"] for hypothesis in json.loads(line)["n_best"]]
        for line in process.stdout.splitlines()
    ]
    assert results == [
        [hypothesis.text for hypothesis in translations] for translations in expected
    ]
    assert (
        results[0][1].startswith("Wir")
        and results[2][0].startswith("am Montag um")
        and results[3] == [""]
    )
    process = mindseq("translate", "--model", trained_run, *flags, stdin=b"one\n")
    assert process.returncode == 2 and "has 5 lines" in process.stderr


def test_an_ensemble_of_one_model_twice_is_that_model(trained_run, translator):
    options = {"beam": 1, "repetition_penalty": 0.3, "max_length": 20}
    assert Translator.load([trained_run] * 2).translate(SOURCES, **options) == translator.translate(
        SOURCES, **options
    )


@pytest.mark.slow
def test_an_export_applies_the_penalty_as_the_model_does(export_folder, translator):
    options = {"beam": 1, "repetition_penalty": 0.2, "max_length": 20}
    expected = translator.translate(SOURCES, **options)
    assert Translator.load(export_folder).translate(SOURCES, **options) == expected
    assert expected != translator.translate(SOURCES, beam=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": 5, "sample": False}, "needs decoding.sample"),
        ({"temprature": 1}, "no decoding option 'temprature'"),
        ({"sample": True, "beam": 4}, "sampling has no beam"),
        ({"min_length": 9, "max_length": 5}, "over max_length"),
        ({"mbr": True, "beam": 1}, "several hypotheses"),
        ({"target_prefix": ["a", "b"]}, "1 lines but 2"),
        ({"target_prefix": "am am am", "max_length": 3}, "prefix of line 1"),
        ({"banned_ids": list(range(2000))}, "forbid every token"),
        ({"banned_ids": list(range(2000)), "sample": True}, "forbid every token"),
    ],
)
def test_invalid_options_raise_a_user_error(translator, options, message):
    with pytest.raises(UserError, match=message):
        translator.translate(["one"], **options)


@pytest.mark.slow
def test_the_deterministic_options_give_transformers_output_on_t5_small(trained_run):
    name = "google-t5/t5-small"
    translator = Translator.load(name)
    reference = TransformersReference(name)
    sentences = [
        "The more we read, the more we know, and the more we know, the more we read.",
        "Yes, yes, yes.",
    ]
    prompts = [f"translate English to German: {sentence}" for sentence in sentences]
    plain = {beam: translator.translate(prompts, beam, max_length=30) for beam in (1, 3)}
    effective = set()
    start = torch.tensor([[0, *reference.tokenizer.encode("Wenn wir", add_special_tokens=False)]])
    for beam, (options, reference_options) in itertools.product(
        (1, 3),
        [
            ({"repetition_penalty": 9}, {"repetition_penalty": 9.0}),
            ({"repetition_penalty": 0.5}, {"repetition_penalty": 0.5}),
            ({"no_repeat_ngram": 2}, {"no_repeat_ngram_size": 2}),
            ({"min_length": 20}, {"min_new_tokens": 20}),
            (
                {"target_prefix": "Wenn wir"},
                {"decoder_input_ids": start, "max_new_tokens": 31 - start.shape[1]},
            ),
        ],
    ):
        expected = [
            reference.generate(
                prompt, num_beams=beam, **{"max_new_tokens": 30, **reference_options}
            )
            for prompt in prompts
        ]
        assert translator.translate(prompts, beam, max_length=30, **options) == expected, options
        effective.update(options if expected != plain[beam] else ())
    assert len(effective) == 4

    inputs = reference.tokenizer(prompts[0], return_tensors="pt")
    details = {"output_scores": True, "return_dict_in_generate": True}
    best = reference.model.generate(
        **inputs, num_beams=4, num_return_sequences=3, max_new_tokens=30, **details
    )
    (translations,) = translator.translate_n_best(prompts[:1], 3, 4, max_length=30)
    assert [hypothesis.text for hypothesis in translations] == reference.tokenizer.batch_decode(
        best.sequences, skip_special_tokens=True
    )
    assert [hypothesis.score for hypothesis in translations] == pytest.approx(
        best.sequences_scores.tolist(), abs=1e-4
    )
    with pytest.raises(UserError, match="cannot form an ensemble"):
        Translator.load([name, trained_run])
