"""Tests that run whole jobs through the launcher, on the loopback address."""

import shutil
import signal
import time

import numpy as np
import psutil
import pytest

from tests.helpers import TINY_RUN, Job, free_port, read_metrics, set_flags, write_lines
from transformer.data.sample_task import sample_pairs
from transformer.launch.processes import rank_of

pytestmark = pytest.mark.slow

ENDLESS = "training.max_updates=100000"


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """Return the flags of a tiny run that validates on one sentence.

    Each update has nine rows, so two ranks cannot share the rows equally.
    """
    folder = tmp_path_factory.mktemp("corpus")
    write_lines(folder / "train.tsv", map("\t".join, sample_pairs("train")[:200]))
    write_lines(folder / "valid.tsv", map("\t".join, sample_pairs("valid")[:1]))
    data = [f"data.{split}.a.tsv={folder / split}.tsv" for split in ("train", "valid")]
    training = (
        "training={tokens_per_update: 576, max_updates: 20, log_every: 1, validate_every: 10}"
    )
    schedule = "training.schedule={name: inverse_sqrt, warmup: 10}"
    return [
        "--device",
        "cpu",
        *set_flags(
            [*TINY_RUN, *data, "data.row_length=64", training, schedule, "model.dropout=0.1"]
        ),
    ]


@pytest.fixture
def start(flags, tmp_path):
    """Return a function that starts a command. Every started command is killed after the test."""
    jobs = []

    def start(command, *extra_flags, run=tmp_path / "a run"):
        jobs.append(Job(command, *flags, "--run-dir", run, *extra_flags, cwd=tmp_path))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


@pytest.fixture(scope="module")
def single_rank_run(flags, tmp_path_factory):
    """Return the folder of a run on one rank, which the runs on several ranks must match."""
    run = tmp_path_factory.mktemp("one rank")
    Job("train", *flags, "--run-dir", run, "--set", "training.max_updates=40").expect(0)
    return run


def assert_same_updates(run, expected_run, count):
    rows, expected = read_metrics(run), read_metrics(expected_run)[:count]
    assert [row["update"] for row in rows[:count]] == list(range(1, count + 1))
    for key in ("loss", "grad_norm", "tokens", "learning_rate"):
        np.testing.assert_allclose(
            [row[key] for row in rows[:count]], [row[key] for row in expected], 1e-4
        )
    validation, expected_validation = (
        read_metrics(folder, "bleu")[0] for folder in (run, expected_run)
    )
    assert validation["sentences"] == 1
    assert validation["valid_loss"] == pytest.approx(expected_validation["valid_loss"], rel=1e-4)


def ranks_and_descendants(job):
    """Return a job's rank processes, ordered by rank, and all of its descendant processes."""
    children = psutil.Process(job.pid).children(recursive=True)
    ranks = [child for child in children if rank_of(child) is not None]
    return sorted(ranks, key=rank_of), children


def assert_all_gone(processes):
    _, alive = psutil.wait_procs(processes, timeout=5)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_a_run_resumed_on_different_numbers_of_ranks_matches_a_single_rank(
    start, single_rank_run, tmp_path
):
    run = tmp_path / "a run"
    output = start("launch").expect(0)
    assert "update 20/20" in output and output.count("Reading the training text") == 1
    assert len(list(run.glob("logs/*/worker_*.log"))) == 2
    start("train", "--set", "training.max_updates=25").expect(0)
    start("launch", "--set", "training={max_updates: 40, tokens_per_batch: 128}").expect(0)
    assert [row["micro_batches"] for row in read_metrics(run)] == [1] * 25 + [3] * 15
    assert_same_updates(run, single_rank_run, 40)


def cluster_flags(port, node):
    """Return the flags for machine `node` of a job on two machines with one rank each."""
    return [
        "--ranks",
        1,
        "--nodes",
        2,
        "--node-rank",
        node,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        port,
    ]


@pytest.mark.exhaustive
def test_two_launchers_with_accumulation_act_as_two_machines(start, single_rank_run, tmp_path):
    port = free_port()
    small_batches = ["--set", "training.tokens_per_batch=192"]
    second = start("launch", *cluster_flags(port, 1), *small_batches)
    time.sleep(4)  # Machine 0 does not have to start first.
    start("launch", *cluster_flags(port, 0), *small_batches).expect(0)
    second.expect(0)
    assert_same_updates(tmp_path / "a run", single_rank_run, 20)


@pytest.mark.exhaustive
def test_machines_that_do_not_share_the_run_folder_get_an_error(start, tmp_path):
    port = free_port()
    for job in [
        start("launch", *cluster_flags(port, node), run=tmp_path / f"unshared{node}")
        for node in range(2)
    ]:
        assert "do not share the run folder" in job.expect(2)
    assert not list(tmp_path.glob("unshared*/data"))


@pytest.mark.parametrize(
    "signal_number",
    [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.exhaustive)],
    ids=lambda signal_number: signal_number.name,
)
def test_a_signal_makes_the_ranks_save_and_stop(start, tmp_path, signal_number):
    run = tmp_path / "a run"
    job = start("launch", "--set", ENDLESS, "training.validate_every=9999")
    job.wait_for_update(run, 3)
    _, descendants = ranks_and_descendants(job)
    second_command = "train" if signal_number == signal.SIGINT else "launch"
    assert "in use by a running job" in start(second_command).expect(2)
    job.send_signal(signal_number)
    output = job.expect(128 + signal_number)
    last = read_metrics(run)[-1]["update"]
    assert f"Stopped after update {last}" in output
    assert (run / f"checkpoints/update-{last:08d}.safetensors").exists()
    assert_all_gone(descendants)


@pytest.mark.parametrize("machines", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_a_killed_rank_ends_the_job_quickly(start, tmp_path, machines):
    port = free_port()
    flags_by_machine = [cluster_flags(port, node) for node in range(2)] if machines == 2 else [[]]
    jobs = [start("launch", *machine_flags, "--set", ENDLESS) for machine_flags in flags_by_machine]
    jobs[0].wait_for_update(tmp_path / "a run", 3)
    descendants = [process for job in jobs for process in ranks_and_descendants(job)[1]]
    ranks_and_descendants(jobs[-1])[0][-1].kill()
    for job in jobs:
        assert "rank 1 died" in job.expect(1, timeout=60)
    assert_all_gone(descendants)


@pytest.mark.exhaustive
def test_killing_the_launcher_kills_its_ranks(start, tmp_path):
    job = start("launch", "--set", ENDLESS)
    job.wait_until(lambda: (tmp_path / "a run/config.yaml").exists())
    _, descendants = ranks_and_descendants(job)
    job.send_signal(signal.SIGKILL)
    assert_all_gone(descendants)


def test_a_user_error_on_all_ranks_is_printed_once(start, single_rank_run, tmp_path):
    shutil.copytree(single_rank_run, tmp_path / "a run")
    output = start("launch", "--set", "seed=9").expect(2)
    assert output.count("error: cannot resume") == 1 and "Traceback" not in output
    (log,) = tmp_path.glob("a run/logs/*/worker_0.log")
    assert "error: cannot resume" in log.read_text()


def test_the_error_of_a_crashed_rank_is_shown(start, tmp_path, monkeypatch):
    crash = "import os, json\nif os.getenv('RANK_ID') == '1': json.loads = lambda *_, **__: 1 / 0"
    (tmp_path / "site").mkdir()
    write_lines(tmp_path / "site/sitecustomize.py", [crash])
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    output = start("launch").expect(1)
    assert "ZeroDivisionError" in output and "rank 1 failed" in output
