"""A warning lists the characters that a tokenizer loses, and names their side."""

import io
import logging

import pytest
import sentencepiece

from tests.data.corpora import as_tsv, config_for, prepare_pairs
from tests.helpers import write_lines
from transformer import UserError
from transformer.data.sample_task import sample_pairs
from transformer.training.train import prepare_run

PAIRS = sample_pairs("train")[:100]


@pytest.fixture
def settings(tmp_path):
    """Return settings for a tokenizer like T5's, which normalises text and has no byte pieces."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["x ?", *(text for pair in PAIRS for text in pair)]),
        model_writer=model,
        vocab_size=100,
        character_coverage=1.0,
        minloglevel=2,
    )
    (tmp_path / "given.model").write_bytes(model.getvalue())
    (tmp_path / "valid.tsv").write_text(as_tsv(sample_pairs("valid")[:3]))
    return [f"tokenizer.model={tmp_path / 'given.model'}", "data.valid.v.tsv=valid.tsv"]


def test_the_side_and_the_characters_are_logged(tmp_path, settings, caplog):
    pairs = [*PAIRS, ("We meet at two.", "Wir {treffen} {uns um\x07 zwei\xa0Uhr？")]
    (tmp_path / "a.tsv").write_text(as_tsv(pairs))
    config = config_for(tmp_path, "data.train.a.tsv=a.tsv", f"run_dir={tmp_path}/run", *settings)
    with caplog.at_level(logging.WARNING):
        report = prepare_run(config).report()
    (warning,) = caplog.messages
    assert "cannot write 6 of the" in warning and "on the target side" in warning
    assert "These become the unknown token: '{', '}'." in warning
    assert r"These are dropped: '\x07'." in warning
    assert r"These are changed: '\xa0' to ' ', '？' to '?'." in warning
    assert report["lost_characters"]["source"] == []
    first = report["lost_characters"]["target"][0]
    assert first == {"character": "{", "occurrences": 2, "becomes": None}


@pytest.mark.parametrize("setting", ["data.train.a.tag=<de>", "data.source_prefix='<de> '"])
def test_lost_characters_in_a_tag_or_prefix_are_reported(tmp_path, settings, setting):
    (warning,) = prepare_pairs(tmp_path, PAIRS, *settings, setting).report()["warnings"]
    assert "source side" in warning and "unknown token: '<', '>'." in warning


def test_the_warning_is_logged_even_if_no_pair_is_kept(tmp_path, settings, caplog):
    text = "".join(map(chr, range(0x4E00, 0x4E19)))
    pairs = [(source * 3, text) for source, _ in PAIRS]
    with pytest.raises(UserError, match="leaves no pair"):
        prepare_pairs(tmp_path, pairs, *settings, "data.clean.length_ratio=true")
    assert "unknown token: '一', '丁'" in caplog.text and "and 5 more" in caplog.text


def test_a_piece_list_loses_only_characters_that_are_in_no_piece(tmp_path):
    vocab = write_lines(tmp_path / "vocab", ["<unk>", "<s>", "</s>", "dog", "Hund", *"0123456789"])
    pairs = [(f"dog {digit}", f"Hund {digit} ß") for digit in range(10)]
    (warning,) = prepare_pairs(tmp_path, pairs, f"tokenizer.vocab={vocab}").report()["warnings"]
    assert "target side" in warning and "unknown token: 'ß'." in warning


def test_a_trained_tokenizer_reports_no_loss_even_if_it_simplifies_chinese(tmp_path):
    pairs = [*PAIRS, ("We say\xa0{說}\x07 ▁ e\u0301.", "Wir sagen 說？\u200b 🙂")]
    settings = ["tokenizer.simplify_chinese=true", "data.clean.wrong_script=false"]
    report = prepare_pairs(tmp_path, pairs, *settings).report()
    assert (report["dropped"], report["warnings"]) == ({}, [])
