"""Model folders that are damaged, or replaced while they are read."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import TINY_RUN, assert_same_weights, environment, write_lines
from transformer import Translator, UserError
from transformer.data.sample_task import sample_pairs
from transformer.model.saved_model import open_model, save_model, save_model_file
from transformer.text.tokenizers.huggingface import MarianTokenizer
from transformer.text.tokenizers.sentence_piece import train_sentence_piece
from transformer.training.run_folder import RunFolder

PAIR = (["twenty-one"], ["einundzwanzig"])


@pytest.fixture
def model(trained_run, tmp_path):
    return shutil.copytree(trained_run / "model", tmp_path / "model")


def change_description(model, key, value):
    description = holder = json.loads((model / "model.json").read_text())
    *parents, name = key.split(".")
    for parent in parents:
        holder = holder[parent]
    holder[name] = value
    (model / "model.json").write_text(json.dumps(description))


def save_filled(folder, card, value):
    shapes = card.spec.weight_shapes()
    weights = {name: np.full(shape, value, np.float32) for name, shape in shapes.items()}
    save_model(folder, card, weights, filled_with=value)


def filling(stored):
    (value,) = {float(array.max()) for array in stored.read_weights().values()}
    assert value == stored.description["filled_with"]
    return value


def test_an_open_model_stays_itself_when_its_folder_is_replaced(model):
    card = open_model(model).card
    save_filled(model, card, 1)
    stored = open_model(model)
    save_filled(model, card, 2)
    assert (filling(stored), filling(open_model(model))) == (1, 2)


def test_at_every_step_of_a_replacement_the_folder_holds_one_whole_model(model, monkeypatch):
    """This is what a reader sees, and what a crash at that step leaves."""
    card, seen = open_model(model).card, []
    save_filled(model, card, 1)

    def watched(function):
        def call(*arguments, **keywords):
            function(*arguments, **keywords)
            seen.append(filling(open_model(model)))

        return call

    with monkeypatch.context() as patch:
        for name in ("unlink", "replace"):
            patch.setattr(Path, name, watched(getattr(Path, name)))
        patch.setattr(os, "link", watched(os.link))
        save_filled(model, card, 2)
    assert seen == sorted(seen) and set(seen) == {1, 2}


@pytest.mark.parametrize("is_one_file", [False, True])
def test_half_zeroed_weights_are_refused(model, translator, is_one_file):
    path = location = model / "model.safetensors"
    if is_one_file:
        stored = open_model(model)
        save_model_file(path, stored.card, stored.read_weights())
        assert Translator.load(path).score(*PAIR) == translator.score(*PAIR)
    else:
        location = model
    content = path.read_bytes()
    path.write_bytes(content[:-100_000].ljust(len(content), b"\0"))
    with pytest.raises(UserError, match="checksum"):
        Translator.load(location)


def test_another_tokenizer_of_the_same_size_is_refused(model):
    size = open_model(model).card.spec.vocab_size
    lines = [line[::-1] for pair in sample_pairs("train")[:4000] for line in pair]
    other = train_sentence_piece(lines, size)
    assert other.vocab_size == size
    (model / "tokenizer.model").write_bytes(other.serialized)
    with pytest.raises(UserError, match=r"tokenizer\.model is damaged or belongs to another model"):
        Translator.load(model)


@pytest.mark.parametrize("key, value", [("sha256", {}), ("tags", None)])
def test_a_description_without_checksums_or_tags_opens(model, translator, key, value):
    change_description(model, key, value)
    assert Translator.load(model).score(*PAIR) == translator.score(*PAIR)


@pytest.mark.parametrize(
    "key, value",
    [
        *((f"model.{key}", 2_000_000_000) for key in ("decoder_layers", "max_positions")),
        *((f"model.{key}", 2e9) for key in ("hidden_size", "ffn_size", "vocab_size", "heads")),
        ("model.vocab_size", 99),
        ("tags", "<zh>"),
        ("target_language", 5),
        ("bleu_tokenizer", "unknown"),
        ("sha256", None),
        ("tokenizers", None),
        ("tokenizers.source.options", None),
        ("tokenizers.source.options.prefix", None),
        ("format_version", float("inf")),
    ],
)
def test_a_wrong_value_in_the_description_gets_a_message(model, key, value):
    change_description(model, key, value)
    with pytest.raises(UserError, match="Restore"):
        Translator.load(model)


def test_a_vocabulary_with_more_pieces_than_the_table_is_refused(model):
    serialized = MarianTokenizer.serialize((model / "tokenizer.model").read_bytes(), {"a": 10**6})
    (model / "tokenizer.json").write_bytes(serialized)
    options = {
        "size": open_model(model).card.spec.vocab_size,
        "special_ids": {"pad_id": 0, "unk_id": 1, "bos_id": 2, "eos_id": 3},
        "opening": [],
        "closing": [3],
        "tidies_spaces": False,
    }
    entry = {"kind": "marian", "file": "tokenizer.json", "options": options}
    change_description(model, "tokenizers", {"source": entry, "target": entry})
    with pytest.raises(UserError, match=r"tokenizer\.json is missing or damaged"):
        Translator.load(model)


@pytest.mark.parametrize(
    "version, message", [(2, "used only before the first release"), (4, "Upgrade mindseq")]
)
def test_another_format_version_gets_a_true_message(model, version, message):
    change_description(model, "format_version", version)
    with pytest.raises(UserError, match=message) as refusal:
        Translator.load(model)
    assert ("Upgrade" in str(refusal.value)) == (version == 4)


BUSY_RUN = """
import sys
from transformer import load_config, train
from transformer.training.logging import metrics_writer
from transformer.training.checkpoint import best_model
from transformer.training import run_progress

# The newest model is always the best.
run_progress.outranks = best_model.outranks = lambda *rows: False
metrics_writer.write_report = lambda *runs: None  # Drawing it would take most of the run's time.
train(load_config("base.yaml", sys.argv[1:]))
"""


@pytest.mark.slow
def test_a_thousand_loads_beside_a_busy_run_each_equal_one_checkpoint(tmp_path):
    run = RunFolder(tmp_path / "run")
    corpus = write_lines(tmp_path / "a.tsv", map("\t".join, sample_pairs("train")[:300]))
    settings = [
        *TINY_RUN,
        f"run_dir={run.path}",
        f"data={{train: {{a: {{tsv: {corpus}}}}}, hold_out: {{valid: 2}}}}",
        "training={max_updates: 100000, validate_every: 1, keep_checkpoints: 100000}",
        "decoding.max_length=2",
    ]
    job = subprocess.Popen([sys.executable, "-c", BUSY_RUN, *settings], env=environment())
    try:
        while len(run.checkpoints.updates()) < 2:
            assert job.poll() is None
            time.sleep(0.1)
        updates = []
        while len(updates) < 1000 or len(set(updates)) < 50:
            assert job.poll() is None
            stored = open_model(run.path)
            updates.append(stored.description["validation"]["update"])
            expected = run.checkpoints.load(updates[-1]).parts["model"]
            assert_same_weights(dict(stored.read_weights()), dict(expected))
    finally:
        job.kill()
        job.wait()
    assert updates == sorted(updates)
