"""Validation and callbacks see the same model when the ranks split it as on one rank."""

import json

import pytest

from tests.helpers import TINY_RUN, Job, assert_same_weights, read_metrics, set_flags, write_lines
from transformer.data.sample_task import sample_pairs
from transformer.model.saved_model import open_model

pytestmark = pytest.mark.slow

PLUGIN = """
import numpy as np
import transformer

@transformer.register("callback", "probe")
class Probe(transformer.Callback):
    def on_validation(self, run, row):
        def total():
            return float(sum(np.abs(weight).sum() for weight in run.trainable_weights().values()))

        row["total"] = run.on_leader(total)
        try:
            run.weights()
        except transformer.UserError as error:
            row["is_refused"] = float("on_leader" in str(error))
"""


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    write_lines(folder / "train.tsv", map("\t".join, sample_pairs("train")[:200]))
    write_lines(folder / "valid.tsv", map("\t".join, sample_pairs("valid")[:3]))
    (folder / "probe.py").write_text(PLUGIN)
    overrides = [
        *TINY_RUN,
        *(f"data.{split}.a.tsv={folder / split}.tsv" for split in ("train", "valid")),
        "tokenizer.vocab_size=401",
        "decoding={max_length: 6, beam: 2}",
        "training={max_updates: 6, log_every: 2, validate_every: 3, checkpoint_every: 3}",
        "training={moving_average: 0.9, schedule: {warmup: 0}}",
        f"plugins=[{folder / 'probe.py'}]",
        "callbacks=[probe, single_file_model, {name: optimizer_monitor, every: 2}, "
        "{name: sample_translations, every: 4, max_length: 6}]",
    ]
    return ["--device", "cpu", *set_flags(overrides)]


@pytest.fixture(scope="module")
def on_one_rank(flags, tmp_path_factory):
    run = tmp_path_factory.mktemp("one rank")
    Job("train", *flags, "--run-dir", run).expect(0)
    return run


def numbers(row):
    return {
        key: value
        for key, value in row.items()
        if key in ("valid_loss", "bleu", "chrf", "total") or key.startswith("norm/")
    }


def translations_of_the_callback(run):
    rows = map(json.loads, (run / "samples.jsonl").read_text().splitlines())
    return [row["samples"] for row in rows if row["origin"] != "validation"]


@pytest.mark.parametrize(
    ("ranks", "parallel"),
    [
        (2, "{sharding: full}"),
        pytest.param(4, "{sharding: optimizer, tensor: 2}", marks=pytest.mark.exhaustive),
    ],
)
def test_scores_norms_samples_and_snapshots_are_those_of_one_rank(
    flags, on_one_rank, tmp_path, ranks, parallel
):
    run = tmp_path / "run"
    layout = ["--ranks", ranks, "--set", f"parallel={parallel}"]
    Job("launch", *flags, *layout, "--run-dir", run, cwd=tmp_path).expect(0, timeout=900)
    for key in ("valid_loss", "norm/step/target_embedding"):
        rows, expected_rows = read_metrics(run, key), read_metrics(on_one_rank, key)
        assert len(rows) == len(expected_rows) > 1
        for row, expected in zip(rows, expected_rows):
            assert numbers(row) == pytest.approx(numbers(expected), rel=1e-3)
    assert [row["is_refused"] for row in read_metrics(run, "valid_loss")] == [1, 1]
    assert translations_of_the_callback(run) == translations_of_the_callback(on_one_rank) != []
    for model in ("model", "snapshots/update-00000003.safetensors"):
        weights, expected = (open_model(path / model).read_weights() for path in (run, on_one_rank))
        assert_same_weights(weights, expected, 1e-4)
