"""Test the Translator with a small trained model."""

import logging

import numpy as np
import pytest

from tests.reference import ReferenceTransformer
from transformer import Translator, UserError
from transformer.data.sample_task import sample_pairs
from transformer.decoding.engines.model_engine import ModelEngine
from transformer.model.saved_model import ModelCard, open_model
from transformer.model.transformer import Transformer
from transformer.runtime.backend import Backend

SOURCES, TARGETS = map(list, zip(*sample_pairs("test")[:200]))


def count_different(first_lines, second_lines):
    assert len(first_lines) == len(second_lines)
    return sum(left != right for left, right in zip(first_lines, second_lines))


@pytest.mark.parametrize("beam", [pytest.param(1, marks=pytest.mark.slow), 4])
def test_a_translation_does_not_depend_on_its_batch(translator, beam):
    expected = translator.translate(SOURCES, beam=beam, batch_size=64)
    assert count_different(expected, translator.translate(SOURCES[::-1], beam, 7)[::-1]) <= 1
    assert expected[:10] == translator.translate(SOURCES[:10], beam=beam, batch_size=1)


def test_a_long_line_in_the_batch_does_not_change_a_short_line(translator):
    short, long = "We", " ".join(SOURCES[:3])
    (alone,) = translator.translate_n_best([short], 4)
    for lines in ([short, long], [long, short]):
        beside = translator.translate_n_best(lines, 4)[lines.index(short)]
        assert [translation.text for translation in beside] == [
            translation.text for translation in alone
        ]
        assert [translation.score for translation in beside] == pytest.approx(
            [translation.score for translation in alone], abs=1e-4
        )


def test_the_cached_decoder_and_the_scorer_agree_with_pytorch(translator, trained_run):
    stored = open_model(trained_run)
    reference = ReferenceTransformer(stored.card.spec, stored.read_weights()).eval()

    def expected(sources, targets):
        pairs = zip(map(translator.encode, sources), map(translator.encode, targets))
        return pytest.approx([reference.log_prob(*pair) for pair in pairs], abs=2e-4, rel=1e-5)

    sources, wrong = [*SOURCES[:20], "", "x"], [*TARGETS[20:40], "x", ""]
    assert translator.score(sources, wrong) == expected(sources, wrong)
    translations = [best for (best,) in translator.translate_n_best(SOURCES[:20], 1)]
    assert [translation.log_prob for translation in translations] == expected(
        SOURCES[:20], [translation.text for translation in translations]
    )


def test_blank_lines_stay_blank_and_change_nothing(translator):
    first, second = translator.translate(SOURCES[:2])
    assert translator.translate([SOURCES[0], "", " ", SOURCES[1]]) == [first, "", "", second]
    assert translator.translate([]) == translator.score([], []) == []


def test_max_length_bounds_the_output(translator):
    (whole,), (cut,) = (
        translator.translate(SOURCES[:1], 1, max_length=limit) for limit in (None, 2)
    )
    assert translator.encode(cut)[:-1] == translator.encode(whole)[:2]


def test_a_model_that_never_ends_stops_at_its_limit_and_cut_lines_are_named(translator, caplog):
    tokenizer = translator.card.tokenizers.target
    spec = translator.card.spec.model_copy(
        update={
            "max_positions": 16,
            "positions": "learned",
            "decoder_layers": 1,
            "tie_output": False,
        }
    )
    model = Transformer(spec, Backend())
    weights = model.export_weights()
    (word,) = tokenizer.encode("am")
    weights["decoder.norm.gamma"][:], weights["decoder.norm.beta"][:] = 0, 1
    weights["output_embedding"][:] = (np.arange(spec.vocab_size) == word)[:, None]
    weights["output_embedding"][tokenizer.eos_id] = -1
    model.load_weights(weights)
    card = ModelCard(spec, translator.card.tokenizers, translator.card.decoding, None)
    endless = Translator(ModelEngine(model, tokenizer.bos_id), card)
    lines = [" ".join(["am"] * count) for count in (15, 16, 5000)]
    with caplog.at_level(logging.WARNING):
        assert endless.translate(lines, max_length=128) == [" ".join(["am"] * 16)] * 3
    assert [message.split(" has")[0] for message in caplog.messages[:2]] == ["line 2", "line 3"]
    assert caplog.messages[2:] == [
        f"the output of line {number} is cut at 16 tokens. This is the model's length limit."
        for number in (1, 2, 3)
    ]
    with pytest.raises(UserError, match="line 2 has 17 tokens"):
        endless.score(lines, lines)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda translator: translator.translate("a sentence"), "list of strings"),
        (lambda translator: translator.translate([None]), "line 1"),
        (lambda translator: translator.translate(["a", "\ud800"]), "line 2"),
        (lambda translator: translator.translate(["a"], beam=0), "beam"),
        (lambda translator: translator.translate(["a"], beam=10**6), "beam"),
        (lambda translator: translator.translate(["a"], batch_size=-1), "batch_size"),
        (lambda translator: translator.translate_n_best(["a"], 3, beam=2), "beam of at least 3"),
        (lambda translator: translator.score(["a"], []), "1 sources but 0 targets"),
    ],
)
def test_invalid_arguments_raise_a_user_error(translator, call, message):
    with pytest.raises(UserError, match=message):
        call(translator)
