"""Whole jobs with a split model, on the loopback address. They must match a job on one rank."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import (
    TINY_RUN,
    Job,
    assert_same_weights,
    free_port,
    read_metrics,
    set_flags,
    snapshot,
    write_lines,
)
from tests.test_stored_formats import CONFIG_OF_RUN, FORMAT_1, expected_results
from transformer.cli.main import main
from transformer.data.sample_task import sample_pairs
from transformer.model.saved_model import open_model
from transformer.training.run_folder import RunFolder

pytestmark = pytest.mark.slow

UPDATES = 20
STOPPED = 128 + signal.SIGTERM
OPTIMIZER, FULL, TENSOR = "sharding: optimizer", "sharding: full", "tensor: 2"


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """Return the flags of a tiny run with dropout, a moving average and an odd vocabulary."""
    folder = tmp_path_factory.mktemp("corpus")
    write_lines(folder / "train.tsv", map("\t".join, sample_pairs("train")[:200]))
    write_lines(folder / "valid.tsv", map("\t".join, sample_pairs("valid")[:1]))
    overrides = [
        *TINY_RUN,
        *(f"data.{split}.a.tsv={folder / split}.tsv" for split in ("train", "valid")),
        "data.row_length=64",
        "tokenizer.vocab_size=401",
        "model.dropout=0.1",
        f"training={{max_updates: {UPDATES}, moving_average: 0.8, tokens_per_update: 576}}",
        "training={log_every: 1, checkpoint_every: 3, validate_every: 10}",
        "training.schedule={name: inverse_sqrt, warmup: 10}",
        f"plugins=[{Path(__file__).with_name('faults_plugin.py')}]",
        "callbacks.single_file_model.keep=1",
    ]
    return ["--device", "cpu", *set_flags(overrides)]


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    run = RunFolder(tmp_path_factory.mktemp("one rank"))
    Job("train", *flags, "--run-dir", run.path).expect(0)
    return run


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path / "run")


@pytest.fixture
def start(flags, run, tmp_path):
    """Return a function that starts or resumes `run`. Its jobs are killed after the test."""
    jobs = []

    def start(layout, *overrides, ranks=2, launcher_flags=()):
        command = ["launch", "--ranks", ranks, *launcher_flags] if layout else ["train"]
        overrides = set_flags([f"parallel={{{layout}}}", *overrides])
        jobs.append(Job(*command, *flags, "--run-dir", run.path, *overrides, cwd=tmp_path))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


def fault(cause, update):
    return f"callbacks.fault={{cause: {cause}, update: {update}}}"


def assert_same_rows(run, unbroken, *keys):
    """Compare `keys` in the rows of metrics that have the first of them."""
    rows, expected = (read_metrics(folder.path, keys[0]) for folder in (run, unbroken))
    for key in ("update", *keys):
        np.testing.assert_allclose(
            [row[key] for row in rows], [row[key] for row in expected], 1e-4, err_msg=key
        )


def assert_same_model(path, expected_path):
    model, expected = open_model(path), open_model(expected_path)
    assert model.card.describe() == expected.card.describe()
    assert_same_weights(model.read_weights(), expected.read_weights(), 1e-5)


def assert_same_run(run, unbroken):
    assert_same_rows(run, unbroken, "loss", "grad_norm", "tokens")
    assert_same_rows(run, unbroken, "valid_loss")
    end, expected_end = (folder.checkpoints.load(UPDATES).parts for folder in (run, unbroken))
    assert end.keys() == expected_end.keys() == {"model", "average", "optimizer", "cell"}
    for part in expected_end:
        assert_same_weights(end[part], expected_end[part], 1e-5)
    assert sorted(path.name for path in run.model.iterdir()) == sorted(
        path.name for path in unbroken.model.iterdir()
    )
    for name in ("model", f"snapshots/update-{UPDATES:08d}.safetensors"):
        assert_same_model(run.path / name, unbroken.path / name)
    assert_no_leftovers(run)


def assert_no_leftovers(run):
    names = {path.name.partition(".")[0] for path in run.checkpoints.folder.iterdir()}
    assert names == {run.checkpoints.path(update).stem for update in run.checkpoints.updates()}


def average(run, output):
    arguments = ["--config", run.config, "--run-dir", run.path, "--last", 2, "--output", output]
    assert main(["average", *map(str, arguments)]) == 0
    return output


def test_a_run_that_changes_its_layout_at_each_resume_ends_as_an_unbroken_one(
    start, run, unbroken, tmp_path
):
    assert "rank 1 died" in start(OPTIMIZER, fault("kill", 9)).expect(1)
    assert run.checkpoints.rank_path(9, 0).exists()
    assert run.checkpoints.updates() == [3, 6]
    for update in (3, 6):
        run.checkpoints.load(update)

    output = start(TENSOR, fault("signal", 10)).expect(STOPPED)
    assert "Resuming after update 6." in output and "Stopped after update 11" in output
    assert "Resuming after update 11." in start("", fault("signal", 12)).expect(STOPPED)
    assert "Resuming after update 13." in start(FULL).expect(0)

    assert run.checkpoints.rank_path(UPDATES, 1).exists()
    assert_same_run(run, unbroken)
    assert_same_model(average(run, tmp_path / "a"), average(unbroken, tmp_path / "b"))


@pytest.mark.exhaustive
def test_a_run_that_changes_its_number_of_ranks_averages_its_last_checkpoints(
    start, run, unbroken, tmp_path
):
    start(FULL, fault("signal", 6), ranks=3).expect(STOPPED)
    start(f"{TENSOR}, {OPTIMIZER}", fault("signal", 18), ranks=4).expect(STOPPED)
    run.checkpoints.rank_path(19, 2).unlink()
    output = start(OPTIMIZER, "training={average_last: 2, moving_average: null}").expect(0)
    assert "is damaged" in output and "Resuming after update 18." in output
    assert_same_rows(run, unbroken, "loss", "grad_norm", "tokens")
    # Only the first validation is comparable, because this run ends without a moving average.
    first, expected = (read_metrics(folder.path, "valid_loss")[0] for folder in (run, unbroken))
    assert first["valid_loss"] == pytest.approx(expected["valid_loss"], rel=1e-4)
    assert_same_model(run.model, average(unbroken, tmp_path / "average"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("cause", "message"),
    [("full_disk", "No space left"), ("nan", "the weights are no longer finite")],
)
def test_a_failed_save_on_one_rank_gives_one_error(start, run, cause, message):
    output = start(FULL, fault(cause, 6)).expect(1)
    assert output.count("error: ") == 1 and message in output and "Traceback" not in output
    assert run.checkpoints.updates() == [3]
    run.checkpoints.load(3)
    assert_no_leftovers(run)


@pytest.mark.exhaustive
def test_a_split_run_goes_back_from_a_checkpoint_that_has_diverged(start, run, unbroken):
    shutil.copytree(unbroken.path, run.path)
    before = snapshot(run.model)
    settings = "training={max_updates: 24, checkpoint_every: 1, max_skips_in_a_row: 2}"
    output = start(FULL, settings, "training.optimizer.learning_rate=1e30").expect(1)
    assert "up to update 21 are kept" in output  # The weights of 21 are finite, and huge.
    assert snapshot(run.model) == before
    assert "goes back to the checkpoint of update 20" in start(TENSOR, settings).expect(0)
    assert run.checkpoints.rank_path(21, 1).with_suffix(".diverged").exists()
    assert all(row["loss"] and not row["skipped"] for row in read_metrics(run.path))


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", [FULL, TENSOR])
def test_two_launchers_with_a_split_model_act_as_two_machines(start, run, unbroken, layout):
    cluster = ["--nodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    jobs = [
        start(layout, ranks=1, launcher_flags=[*cluster, "--node-rank", node]) for node in range(2)
    ]
    for job in jobs:
        job.expect(0)
    assert_same_run(run, unbroken)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "last_update", "layout"),
    [("run", 200, TENSOR), ("joint", 200, OPTIMIZER), ("lora", 20, FULL)],
)
def test_a_released_run_goes_on_with_a_split_model(name, last_update, layout, tmp_path):
    copy = shutil.copytree(FORMAT_1, tmp_path / "copy")
    expected, before = expected_results(name), read_metrics(copy / name)
    limit = last_update + len(expected["next_losses"])
    overrides = [f"training={{max_updates: {limit}, log_every: 1}}", f"parallel={{{layout}}}"]
    launch = ["launch", "--device", "cpu", "--ranks", 2, "--config", copy / CONFIG_OF_RUN[name]]
    Job(*launch, *set_flags(overrides), cwd=tmp_path).expect(0)
    losses = [row["loss"] for row in read_metrics(copy / name)[len(before) :]]
    assert losses == pytest.approx(expected["next_losses"], rel=1e-4)
    if name != "run":
        validation = read_metrics(copy / name, "valid_loss")[-1]
        assert validation["valid_loss"] == pytest.approx(expected["next_valid_loss"], rel=1e-4)
