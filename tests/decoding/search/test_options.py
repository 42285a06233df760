"""Sampling against the model's probabilities, and the other options against transformers."""

import collections
import dataclasses
import itertools
import json

import numpy as np
import pytest
import sacrebleu
import scipy.stats
import torch

from tests.convert.hub_models import Theirs
from tests.decoding.search.test_beam import BOS, EOS, OPTIONS, MadeUpEngine, next_log_probs
from tests.helpers import mindseq, write_lines
from transformer import Translator, UserError
from transformer.data.sample_task import sample_pairs
from transformer.decoding.engines.ensemble import Ensemble
from transformer.decoding.search.batching import search

SOURCES = [source for source, _ in sample_pairs("test")[:12]]
HOT = {"temperature": 2.0, "seed": 1, "max_length": 12}


def chance_of(ids, temperature, top_k, top_p):
    """Worked out the slow way."""
    chance = 1.0
    for at, token in enumerate(ids):
        probs = np.exp(next_log_probs([7], [BOS, *ids[:at]]) / temperature)
        ranked = [one for one in np.argsort(-probs) if one != BOS][: top_k or None]
        shares = probs[ranked] / probs[ranked].sum()
        kept = [one for place, one in enumerate(ranked) if shares[:place].sum() < top_p]
        chance *= probs[token] / probs[kept].sum() if token in kept else 0
    return chance


@pytest.mark.slow
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (2, 3, 1), (1.5, 0, 0.8), (3, 3, 0.6)]
)
def test_sampling_frequencies_fit_the_probabilities(temperature, top_k, top_p):
    chosen = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    options = dataclasses.replace(
        OPTIONS, beam=10, max_length=2, batch_size=64, sample=True, seed=0, **chosen
    )
    found = search(MadeUpEngine(), [[7]] * 300, options)
    counts = collections.Counter(tuple(one.ids) for samples in found for one in samples)
    every = [(EOS,), *itertools.product((2, 3, 4), (EOS, 2, 3, 4))]
    expected = {ids: 3000 * chance for ids in every if (chance := chance_of(ids, **chosen))}
    assert counts.keys() <= expected.keys() and len(counts) > 1
    assert (
        scipy.stats.chisquare([counts[ids] for ids in expected], [*expected.values()]).pvalue
        > 0.001
    )


def test_a_real_models_first_tokens_fit_too(translator):
    engine, source = translator.engine, [translator.encode("and")]
    first = engine.step(engine.start(source, 1, 1), np.array([[2]]), np.array([[0]]), 6)
    found = translator.translate_n_best(
        ["and"] * 20, 200, max_length=1, temperature=3, top_k=6, seed=2
    )
    counts = collections.Counter(round(one.log_prob, 3) for samples in found for one in samples)
    shares = torch.softmax(torch.tensor(first.log_probs[0, 0]).double() / 3, 0).numpy()
    assert sorted(counts) == pytest.approx(sorted(first.log_probs[0, 0]), abs=2e-3)
    assert (
        scipy.stats.chisquare([counts[one] for one in sorted(counts)[::-1]], 4000 * shares).pvalue
        > 0.001
    )


def test_a_seed_fixes_each_lines_samples_whatever_its_batch(translator):
    whole = translator.translate(SOURCES, **HOT)
    assert translator.translate(SOURCES, batch_size=5, **HOT) == whole
    assert translator.translate(SOURCES[7:], first_line_number=8, **HOT) == whole[7:]
    assert translator.translate(SOURCES, **{**HOT, "seed": 2}) != whole
    assert translator.translate(SOURCES, **{**HOT, "seed": None}) != translator.translate(
        SOURCES, **{**HOT, "seed": None}
    )
    assert translator.translate(SOURCES, top_k=1) == translator.translate(SOURCES, beam=1)


def test_mbr_takes_the_sample_of_best_mean_chrf(translator):
    for samples, (best, *_) in zip(
        translator.translate_n_best(SOURCES[:4], 6, **HOT),
        translator.translate_n_best(SOURCES[:4], 2, samples=6, mbr=True, **HOT),
    ):
        texts = [one.text for one in samples]
        means = [
            np.mean([sacrebleu.sentence_chrf(this, [that]).score for that in texts])
            for this in texts
        ]
        assert (best.text, best.score) == (texts[np.argmax(means)], pytest.approx(max(means)))


def test_an_ensemble_takes_the_mean_of_the_probabilities():
    class Other(MadeUpEngine):
        def start(self, sources, beam, batch_size):
            return super().start([[*source, 5] for source in sources], beam, batch_size)

    ensemble = Ensemble([MadeUpEngine(), Other()], BOS)
    for one in search(ensemble, [[7]], OPTIONS)[0]:
        steps = [
            np.mean(
                [
                    np.exp(next_log_probs(source, [BOS, *one.ids[:at]])[token])
                    for source in ([7], [7, 5])
                ]
            )
            for at, token in enumerate(one.ids)
        ]
        assert one.log_prob == pytest.approx(np.log(steps).sum())
        assert ensemble.score([[7]], [one.ids]) == pytest.approx([one.log_prob])


def test_the_command_line_has_the_same_options(trained_run, translator, tmp_path):
    lines, prefixes = [*SOURCES[:3], ""], ["Wir", "", "am Montag um", "x"]
    flags = ["--target-prefixes", write_lines(tmp_path / "starts", [*prefixes, " "]), "--n-best", 2]
    flags += ["--temperature", 2, "--top-p", 0.9, "--seed", 3, "--repetition-penalty", 1.2]
    given = write_lines(tmp_path / "input", lines)
    done = mindseq("translate", "--model", trained_run, trained_run, "--input", given, *flags)
    options = {"temperature": 2, "top_p": 0.9, "seed": 3, "repetition_penalty": 1.2}
    expected = Translator.load([trained_run] * 2).translate_n_best(
        lines, 2, target_prefix=prefixes, **options
    )
    found = [
        [one["text"] for one in json.loads(line)["n_best"]] for line in done.stdout.splitlines()
    ]
    assert found == [[one.text for one in own] for own in expected]
    assert (
        found[0][1].startswith("Wir")
        and found[2][0].startswith("am Montag um")
        and found[3] == [""]
    )
    done = mindseq("translate", "--model", trained_run, *flags, stdin=b"one\n")
    assert done.returncode == 2 and "has 5 lines" in done.stderr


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
def test_bad_options(translator, options, message):
    with pytest.raises(UserError, match=message):
        translator.translate(["one"], **options)


@pytest.mark.slow
def test_the_deterministic_options_give_transformers_output_on_t5_small(trained_run):
    name = "google-t5/t5-small"
    ours, theirs = Translator.load(name), Theirs(name)
    sentences = [
        "The more we read, the more we know, and the more we know, the more we read.",
        "Yes, yes, yes.",
    ]
    prompts = [f"translate English to German: {one}" for one in sentences]
    plain = {beam: ours.translate(prompts, beam, max_length=30) for beam in (1, 3)}
    effective = set()
    start = torch.tensor([[0, *theirs.tokenizer.encode("Wenn wir", add_special_tokens=False)]])
    for beam, (our_options, their_options) in itertools.product(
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
            theirs.generate(one, num_beams=beam, **{"max_new_tokens": 30, **their_options})
            for one in prompts
        ]
        assert ours.translate(prompts, beam, max_length=30, **our_options) == expected, our_options
        effective.update(our_options if expected != plain[beam] else ())
    assert len(effective) == 4

    inputs = theirs.tokenizer(prompts[0], return_tensors="pt")
    details = {"output_scores": True, "return_dict_in_generate": True}
    best = theirs.model.generate(
        **inputs, num_beams=4, num_return_sequences=3, max_new_tokens=30, **details
    )
    (found,) = ours.translate_n_best(prompts[:1], 3, 4, max_length=30)
    assert [one.text for one in found] == theirs.tokenizer.batch_decode(
        best.sequences, skip_special_tokens=True
    )
    assert [one.score for one in found] == pytest.approx(best.sequences_scores.tolist(), abs=1e-4)
    with pytest.raises(UserError, match="cannot form an ensemble"):
        Translator.load([name, trained_run])
