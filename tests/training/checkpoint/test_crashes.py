"""Real processes that are killed, interrupted or run out of disk.

MINDSEQ_TEST_KILLS=20 gives the long form of the first test.
"""

import json
import os
import random
import resource
import signal
import time
from pathlib import Path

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
FAULTS_PLUGIN = Path(__file__).with_name("faults_plugin.py")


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


class HeldJob(Job):
    """A training job that waits in the first save at or after `update`, until it is released.

    A tiny run takes so little time that it could otherwise finish before a signal reaches it.
    """

    def __init__(self, flags, run, update):
        self.marker = run.with_name(f"held at {update}")
        self.marker.unlink(missing_ok=True)
        self.release_file = run.with_name(f"released at {update}")
        options = {"update": update, "marker": str(self.marker), "release": str(self.release_file)}
        hold = [f"plugins=[{FAULTS_PLUGIN}]", f"callbacks.held_save={json.dumps(options)}"]
        super().__init__("train", *flags, *set_flags(hold), "--run-dir", run)

    def release(self):
        self.release_file.touch()


def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(flags, unbroken, tmp_path):
    rng, run = random.Random(0), tmp_path / "run"
    for kill in range(KILLS):
        update = max([0, *RunFolder(run).checkpoints.updates()]) + rng.randint(4, 9)
        job = HeldJob(flags, run, update + 3)
        try:
            if kill % 4 == 0:  # while it prepares, loads or compiles
                time.sleep(rng.uniform(0.5, 5))
            elif kill % 2:  # while it saves
                job.wait_until(job.marker.exists)
                assert any(run.glob("checkpoints/.*.partial"))
            else:  # while it trains
                job.wait_until(lambda job=job: "it compiles the graph" in job.output())
                job.wait_for_update(run, update)
                time.sleep(rng.uniform(0, 0.05))
            assert job.poll() is None, job.output()
        finally:
            job.kill()
    Job("train", *flags, "--run-dir", run).expect(0)
    assert_same_run(run, unbroken)


def test_ctrl_c_a_full_disk_and_a_damaged_checkpoint_lose_nothing(flags, unbroken, tmp_path):
    run = RunFolder(tmp_path / "run")
    # The signal may arrive at any later update, and a resume would remove the oldest checkpoint.
    flags = [*flags, "--set", f"training.keep_checkpoints={UPDATES}"]
    job = HeldJob(flags, run.path, UPDATES // 2)
    job.wait_for_update(run.path, 10)
    job.send_signal(signal.SIGINT)
    job.release()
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
