"""Test that prepared data is correct, is reused when possible, and survives failures."""

import collections
import io
import logging
import os
import signal
import subprocess
import sys
from unittest.mock import Mock

import pytest
import sentencepiece

from tests.data.corpora import as_tsv, config_for, prepare, prepare_pairs, stored_pairs
from tests.helpers import ROOT, environment, snapshot
from transformer import UserError, load_config
from transformer.data.prepare import chunks, vocabulary
from transformer.data.prepare.preparation import Preparation
from transformer.data.prepare.report import describe
from transformer.data.prepared import PreparedData
from transformer.data.sample_task import sample_pairs
from transformer.data.sampler import Cursor
from transformer.training.train import prepare_run

PAIRS = sample_pairs("train")[:100]
CORPUS = "data.train.a.tsv=a.tsv"


def test_pairs_are_kept_or_held_out_whatever_the_size_of_a_chunk(tmp_path, monkeypatch):
    data = prepare_pairs(tmp_path, PAIRS)
    assert sorted(stored_pairs(data) + data.held_out["valid"]) == sorted(PAIRS)
    assert len(data.held_out["valid"]) == 5
    assert data.targets[0][-1] == data.tokenizers.target.eos_id
    assert data.row_length % 16 == 0
    monkeypatch.setattr(chunks, "_MAX_PAIRS", 7)
    assert prepare(tmp_path, CORPUS, into="again").fingerprint == data.fingerprint


def test_data_is_reused_without_reading_the_text_if_its_inputs_are_unchanged(tmp_path, monkeypatch):
    first = prepare_pairs(tmp_path, PAIRS).fingerprint
    written_time = (tmp_path / "data/source.ids").stat().st_mtime_ns
    # The same text in another encoding is read again, but not tokenized again.
    (tmp_path / "a.tsv").write_bytes(as_tsv(PAIRS).encode("utf-16"))
    assert prepare(tmp_path, CORPUS).fingerprint == first
    with monkeypatch.context() as patch:
        survey = "transformer.data.prepare.preparation.survey_corpora"
        patch.setattr(survey, Mock(side_effect=AssertionError))
        assert prepare(tmp_path, CORPUS, "seed=5").fingerprint == first
    assert (tmp_path / "data/source.ids").stat().st_mtime_ns == written_time

    # An edit is detected even if the size and the modification time stay the same.
    status = (tmp_path / "a.tsv").stat()
    (tmp_path / "a.tsv").write_bytes(as_tsv(PAIRS).replace("We", "He").encode("utf-16"))
    os.utime(tmp_path / "a.tsv", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert prepare(tmp_path, CORPUS).fingerprint != first


def test_the_same_text_in_other_corpora_is_prepared_again(tmp_path):
    for index in range(3):
        (tmp_path / f"p{index}").write_text(as_tsv(PAIRS[30 * index : 30 * index + 30]))
    for first, second, sizes in (("p[01]", "p2", [60, 30]), ("p0", "p[12]", [30, 60])):
        corpora = f"data.train={{a: {{tsv: '{first}'}}, b: {{tsv: '{second}', tag: bt}}}}"
        report = prepare(tmp_path, corpora).report()
        assert [corpus["read"] for corpus in report["corpora"].values()] == sizes
    assert "c" in prepare(tmp_path, corpora.replace("b:", "c:")).report()["corpora"]


def test_data_is_cleaned_again_for_a_new_test_set_unless_a_run_has_trained(tmp_path, caplog):
    first = prepare_pairs(tmp_path, PAIRS).fingerprint
    (tmp_path / "t.tsv").write_text(as_tsv(PAIRS[:9]))
    config = config_for(tmp_path, CORPUS, "data.test.t.tsv=t.tsv")
    with caplog.at_level(logging.WARNING):
        data = Preparation(config, tmp_path / "data").finish(is_trained_on=True)
    assert data.fingerprint == first
    assert "may contain some validation or test pairs" in caplog.text
    assert Preparation(config, tmp_path / "data").finish().report()["dropped"] == {"overlap": 9}


def test_a_failure_leaves_the_earlier_data(tmp_path):
    prepare_pairs(tmp_path, PAIRS)
    before = snapshot(tmp_path / "data")
    with pytest.raises(UserError, match=r"Raise data\.max_length"):
        prepare(tmp_path, CORPUS, "data.max_length=2")
    preparation = Preparation(config_for(tmp_path, CORPUS, "data.max_length=99"), tmp_path / "data")
    (tmp_path / "a.tsv").write_text(as_tsv(PAIRS[::-1]))
    with pytest.raises(UserError, match="changed while it was read"):
        preparation.finish()
    assert snapshot(tmp_path / "data") == before


KILLED_AT_THE_NTH_WRITE = """
import os, signal, sys
from transformer.cli.main import main
left = int(sys.argv[1])
def count(event, arguments):
    global left
    is_write = event == "os.rename" or (event == "open" and arguments[2] & os.O_WRONLY)
    if is_write and "/data" in str(arguments[0]).replace("/.data", "/data"):
        left -= 1
        if not left:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count)
main(sys.argv[2:])
"""


@pytest.mark.slow
def test_a_killed_prepare_leaves_complete_data_or_no_data(tmp_path):
    """Kill `prepare` before each write or rename, while it replaces data with other settings."""
    fingerprints = {
        size: prepare_pairs(tmp_path, PAIRS, f"tokenizer.vocab_size={size}").fingerprint
        for size in (400, 500)
    }
    settings = [f"data.root={tmp_path}", CORPUS, f"run_dir={tmp_path / 'run'}"]
    for writes in range(1, 100):
        old = prepare_run(config_for(tmp_path, *settings, "tokenizer.vocab_size=400"))
        assert old.fingerprint == fingerprints[400] and len(stored_pairs(old)) == 95
        assert not list(tmp_path.glob("run/**/*.partial"))
        command = [str(writes), "prepare", "--set", *settings, "tokenizer.vocab_size=500"]
        process = subprocess.run(
            [sys.executable, "-c", KILLED_AT_THE_NTH_WRITE, *command],
            env=environment(PYTHONDONTWRITEBYTECODE="1"),
            capture_output=True,
        )
        if (tmp_path / "run/data/data.json").exists():
            surviving = PreparedData.open(tmp_path / "run/data")
            assert surviving.fingerprint == fingerprints[surviving.tokenizers.target.vocab_size]
            assert set(stored_pairs(surviving)) < set(PAIRS)
        if process.returncode != -signal.SIGKILL:
            break
    assert process.returncode == 0 and writes > 10


def test_corpora_mix_by_weight_and_carry_their_tags(tmp_path):
    for name, pairs in (("a", PAIRS[:60]), ("b", PAIRS[50:]), ("v", sample_pairs("valid")[:3])):
        (tmp_path / name).write_text(as_tsv(pairs))
    corpora = (
        "data.train={a: {tsv: a, weight: 0.5}, b: {tsv: b, weight: 3}, c: {tsv: a, tag: <bt>}}"
    )
    config = config_for(tmp_path, corpora, "data.valid.v={tsv: v, tag: <bt>}")
    data = Preparation(config, tmp_path / "data").finish()
    pairs = stored_pairs(data)
    seen = collections.Counter(
        pairs[index]
        for row in data.sampler(1).take(Cursor(), 10**6, max_epochs=2)[0]
        for index in row
    )
    # A duplicate stays in the corpus with the highest weight.
    assert seen == {
        **dict.fromkeys(PAIRS[:50], 1),
        **dict.fromkeys(PAIRS[50:], 6),
        **{(f"<bt> {source}", target): 2 for source, target in PAIRS[:60]},
    }
    assert data.report()["corpora"]["b"]["share"] == 150 / 235
    assert len(data.tokenizers.source.encode("<bt>")) <= 2  # a space, and the tag in one piece
    assert all(source.startswith("<bt> ") for source, _ in data.validation_examples(config.data))


def test_the_tokenizer_learns_from_a_bounded_seeded_sample_of_the_whole(tmp_path, monkeypatch):
    spy = Mock(wraps=vocabulary.train_sentence_piece)
    monkeypatch.setattr(vocabulary, "train_sentence_piece", spy)
    pairs = sample_pairs("train")[:2000]
    first = prepare_pairs(tmp_path, pairs, "tokenizer.sample_pairs=100")
    monkeypatch.setattr(chunks, "_MAX_PAIRS", 33)
    again = prepare(tmp_path, CORPUS, "tokenizer.sample_pairs=100", "seed=9", into="again")
    assert first.tokenizers.target.serialized == again.tokenizers.target.serialized
    lines = spy.call_args.args[0]
    indices = [pairs.index(pair) for pair in zip(lines[::2], lines[1::2])]
    assert 85 < len(indices) <= 100 and min(indices) < 200 and max(indices) > 1800
    assert not set(lines) & {source for source, _ in first.held_out["valid"]}


@pytest.mark.parametrize("algorithm", ["bpe", "unigram"])
def test_vocabulary_and_chinese_simplification_can_differ_between_the_sides(tmp_path, algorithm):
    pairs = [(f"Say 說 {count}!", f"他說：「{count}個，對嗎？」🙂") for count in range(40)]
    pairs.append(("Say 說 0!", "他说：「0个，对吗？」🙂"))
    options = (
        f"joint: false, source_vocab_size: 280, simplify_chinese: target, algorithm: {algorithm}"
    )
    prepare_pairs(tmp_path, pairs, f"tokenizer={{{options}}}")
    data = PreparedData.open(tmp_path / "data")
    source, target = data.tokenizers
    assert source.vocab_size <= 280 and source.serialized != target.serialized
    assert data.report()["dropped"] == {"duplicate": 1}
    assert all("說" in english and "他说：「" in chinese for english, chinese in stored_pairs(data))
    assert target.decode(target.encode("鷹𠮷🦅，")) == "鹰𠮷🦅，"


def test_an_existing_sentencepiece_model_is_used_unchanged(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for pair in PAIRS for text in pair),
        model_writer=model,
        vocab_size=90,
        bos_id=-1,
        minloglevel=2,
    )
    (tmp_path / "user.model").write_bytes(model.getvalue())
    data = prepare_pairs(tmp_path, PAIRS, f"tokenizer.model={tmp_path / 'user.model'}")
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert data.targets[0].tolist() == [
        *processor.encode(stored_pairs(data)[0][1]),
        processor.eos_id(),
    ]
    assert (data.tokenizers.target.bos_id, data.tokenizers.target.vocab_size) == (90, 91)
    with pytest.raises(UserError, match=r"tokenizer\.model: .*a\.tsv: not a SentencePiece model"):
        prepare(tmp_path, CORPUS, f"tokenizer.model={tmp_path / 'a.tsv'}")


def test_without_byte_fallback_the_unknown_rate_is_reported(tmp_path):
    rare = [(f"aaaa {chr(0x4E00 + index)}", "b") for index in range(30)]
    data = prepare_pairs(tmp_path, PAIRS + rare, "tokenizer={byte_fallback: false, vocab_size: 60}")
    assert "of tokens are unknown" in describe(data.report())


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    (tmp_path / "a").touch()
    with pytest.raises(UserError, match=r"\[parquet\].*pip install 'pyarrow"):
        prepare(tmp_path, "data.train.a.parquet=a")


def prepare_recipe(name, corpus, folder):
    root = ROOT.parent / "shared/data" / corpus
    if not root.is_dir():
        pytest.skip(f"needs a copy of the corpus in ../shared/data/{corpus}")
    config = load_config(ROOT / f"config/{name}.yaml", [f"data.root={root}"])
    return config, Preparation(config, folder).finish()


@pytest.mark.slow
def test_multi30k_fills_its_rows_and_stays_within_its_token_budget(tmp_path):
    config, data = prepare_recipe("multi30k", "multi30k", tmp_path)
    report = data.report()
    assert (report["kept"], report["warnings"]) == (29000, [])
    assert report["row_fill"]["target"] > 0.9
    assert config.training.max_updates * config.training.tokens_per_update <= 3_700_000


def test_tatoeba_is_split_at_random_with_no_source_shared(tmp_path):
    _, data = prepare_recipe("tatoeba_en_zh", "tatoeba", tmp_path)
    parts = [data.held_out["valid"], data.held_out["test"], stored_pairs(data)]
    sources = [{source for source, _ in part} for part in parts]
    assert sum(map(len, sources)) == len(set().union(*sources))
    means = [sum(map(len, part)) / len(part) for part in sources]
    assert means[:2] == pytest.approx([means[2]] * 2, rel=0.05)
    assert data.report()["warnings"] == []  # a file sorted by length must not look shifted
