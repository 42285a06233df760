"""Tests `Translator.stream` against `Translator.translate`."""

import random

import pytest

from tests.translation.tiny_models import TAG, recording_translator, save_tiny_model, tiny_card
from transformer import RunError, Translator, UserError
from transformer.decoding.options import search_options
from transformer.export.whole_search import WholeSearchExport

SEARCHES = [
    {"beam": 1},
    {"beam": 4},
    {"beam": 3, "length_penalty": 3.0, "no_repeat_ngram": 2},
    {"beam": 4, "mbr": True},
    {"seed": 1, "temperature": 3.0},
    {"seed": 2, "samples": 3, "top_k": 2},
    {"seed": 3, "samples": 4, "top_p": 0.3, "mbr": True},
]


@pytest.fixture(scope="module", params=["plain", "gpt"])
def random_model(request, tmp_path_factory):
    """A model with random weights. It writes many byte pieces, which are rarely valid UTF-8."""
    return Translator.load(save_tiny_model(tmp_path_factory.mktemp("tiny"), request.param))


def test_the_pieces_join_to_the_translation_for_random_options(random_model):
    generator = random.Random(0)
    for search in SEARCHES * 6:
        source = " ".join(generator.choices(["We", "meet", "at", "7", "鹰"], k=3))
        options = {
            **search,
            "max_length": generator.randint(12, 44),
            "tag": generator.choice([None, TAG]),
            "target_prefix": generator.choice([None, "Wir", "🙂"]),
        }
        pieces = list(random_model.stream(source, **options))
        assert all(pieces)
        assert ["".join(pieces)] == random_model.translate([source], **options), options


def test_each_piece_comes_at_the_step_that_settles_it(monkeypatch):
    translator = recording_translator(tiny_card(max_length=40), length=30)
    steps = []
    step = translator.searcher.step
    monkeypatch.setattr(translator.searcher, "step", lambda *args: steps.append(1) or step(*args))
    assert [len(steps) for _ in translator.stream("We meet")] == list(range(1, 31))


def test_a_character_of_several_byte_pieces_is_never_cut():
    translator = recording_translator(tiny_card(max_length=40), length=0)
    assert list(translator.stream("We meet", target_prefix="鹰🙂")) == ["鹰", "🙂"]


def test_a_blank_line_gives_no_pieces(random_model):
    assert list(random_model.stream(" \n")) == []


def test_a_cut_output_gives_the_warning_of_translate(random_model, caplog):
    list(random_model.stream("We meet", min_length=3, max_length=3, first_line_number=7))
    assert "the output of line 7 is cut at 3 tokens" in caplog.text


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (["We meet"], {}, "source should be a string"),
        ("a", {"beam": "4"}, "beam should be a number"),
        ("a", {"beams": 4}, "no decoding option 'beams'"),
        ("a", {"n_best": 2}, "takes no n_best"),
        ("a", {"tag": "<2fr>"}, "<2fr>"),
        ("a", {"target_prefix": "Wir " * 9}, "target prefix"),
    ],
)
def test_a_bad_argument_is_raised_by_the_call(source, options, message):
    with pytest.raises(UserError, match=message):
        recording_translator(tiny_card()).stream(source, **options)


def test_what_an_export_cannot_do_is_raised_by_the_call():
    card = tiny_card()
    translator = Translator(WholeSearchExport(None, search_options(card), None, None), card)
    with pytest.raises(UserError, match="fixes beam"):
        translator.stream("a", beam=2)
    with pytest.raises(UserError, match="takes no target prefix"):
        translator.stream("a", target_prefix="Wir")


def test_a_model_that_gives_nan_raises_a_run_error(tmp_path):
    translator = Translator.load(save_tiny_model(tmp_path, scale=float("nan")))
    with pytest.raises(RunError, match="NaN"):
        list(translator.stream("We meet"))


def test_a_stream_that_is_not_read_yet_holds_no_cache(random_model):
    streams = [random_model.stream("We meet") for _ in range(3)]
    assert not random_model.searcher.busy_runners
    assert ["".join(stream) for stream in streams] == random_model.translate(["We meet"] * 3)


def test_closing_the_generator_frees_the_cache_for_the_next_call(random_model):
    engine = random_model.searcher
    pieces = random_model.stream("We meet", min_length=30, max_length=30, seed=1, temperature=9.0)
    next(pieces)
    (runner,) = engine.busy_runners
    assert runner.blocks.free_count + 1 < runner.blocks.block_count
    pieces.close()
    assert not engine.busy_runners
    with engine.runner() as next_runner:
        assert next_runner is runner
        assert runner.blocks.free_count + 1 == runner.blocks.block_count
