"""Real processes that are killed, interrupted or run out of disk.

MINDSEQ_TEST_KILLS=20 gives the long form of the first test.
"""

import os
import random
import resource
import signal
import time

import pytest

from tests.helpers import (
    TINY_RUN,
    Job,
    assert_same_weights,
    read_metrics,
    set_flags,
    snapshot,
    write_lines,
)
from transformer.data.sample_task import sample_pairs
from transformer.training.run_folder import RunFolder

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("MINDSEQ_TEST_KILLS", "4"))
UPDATES = 15 * KILLS


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    corpus = tmp_path_factory.mktemp("corpus") / "a.tsv"
    write_lines(corpus, map("\t".join, sample_pairs("train")[:300]))
    training = ["training={log_every: 1, checkpoint_every: 3, validate_every: 25}"]
    training += [f"training.max_updates={UPDATES}"]
    return set_flags([*TINY_RUN, f"data.train.a.tsv={corpus}", "model.dropout=0.2", *training])


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    Job("train", *flags, "--run-dir", run).expect(0)
    return run


def assert_same_run(run, unbroken):
    for kind in ("loss", "bleu"):
        rows, expected = (
            [{**row, "seconds": 0} for row in read_metrics(path, kind)] for path in (run, unbroken)
        )
        assert rows == expected
    end, expected_end = (
        RunFolder(path).checkpoints.load(UPDATES).parts for path in (run, unbroken)
    )
    for part in expected_end:
        assert_same_weights(end[part], expected_end[part])
    assert list(snapshot(run / "model").values()) == list(snapshot(unbroken / "model").values())
    assert not list(run.rglob("*.partial"))


def stop_during_a_save(job, run):
    deadline = time.monotonic() + 60
    while job.poll() is None and time.monotonic() < deadline:
        if any(run.glob("checkpoints/.*.partial")):
            job.send_signal(signal.SIGSTOP)
            os.waitpid(job.pid, os.WUNTRACED)
            if any(run.glob("checkpoints/.*.partial")):
                return True
            job.send_signal(signal.SIGCONT)
    return False


def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(flags, unbroken, tmp_path):
    rng, run, during_a_save = random.Random(0), tmp_path / "run", 0
    for kill in range(KILLS):
        reached = max([0, *RunFolder(run).checkpoints.updates()])
        job = Job("train", *flags, "--run-dir", run)
        try:
            if kill % 4 == 0:  # while it prepares, loads or compiles
                time.sleep(rng.uniform(0.5, 5))
            else:
                job.wait_until(lambda job=job: "it compiles the graph" in job.output())
                job.wait_for_update(run, reached + rng.randint(1, 9))
                time.sleep(rng.uniform(0, 0.05))
                during_a_save += kill % 2 and stop_during_a_save(job, run)
            assert job.poll() is None, job.output()
        finally:
            job.kill()
    assert during_a_save
    Job("train", *flags, "--run-dir", run).expect(0)
    assert_same_run(run, unbroken)


def test_ctrl_c_a_full_disk_and_a_damaged_checkpoint_lose_nothing(flags, unbroken, tmp_path):
    run = RunFolder(tmp_path / "run")
    # The signal may arrive at any later update, and a resume would remove the oldest checkpoint.
    flags = [*flags, "--set", f"training.keep_checkpoints={UPDATES}"]
    job = Job("train", *flags, "--run-dir", run.path)
    job.wait_for_update(run.path, 10)
    job.send_signal(signal.SIGINT)
    assert job.wait(60) in (130, 143)  # while a graph runs, MindSpore turns SIGINT into SIGTERM
    newest = run.checkpoints.updates()[-1]
    assert f"Stopped after update {newest}" in job.output()

    before = snapshot(run.checkpoints.folder)
    limit = run.checkpoints.path(newest).stat().st_size // 2
    job = Job("train", *flags, "--run-dir", run.path)
    resource.prlimit(job.pid, resource.RLIMIT_FSIZE, (limit, limit))
    assert "error: could not write" in job.expect(1) and "Traceback" not in job.output()
    assert snapshot(run.checkpoints.folder) == before

    run.checkpoints.path(newest).write_bytes(before[run.checkpoints.path(newest)][:-1])
    output = Job("train", *flags, "--run-dir", run.path).expect(0)
    assert "is damaged" in output and "Resuming after update" in output
    assert_same_run(run.path, unbroken)
