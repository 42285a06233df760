"""Tests of the supervisor with a fake `msrun`, for timings that real processes cannot repeat."""

from types import SimpleNamespace

import pytest

from transformer.launch import supervisor
from transformer.launch.logs import JobLogs, Outcome
from transformer.launch.peers import Peers


def job_outcome(tmp_path, outcomes, live, first_failed=None):
    """Return the outcome of a job of three ranks, of which those in `live` are still running."""
    logs = JobLogs(tmp_path)
    for rank in range(3):
        logs.log(rank).write_text(f"last line of rank {rank}\n")
    for rank, outcome in outcomes.items():
        logs.write_outcome(rank, outcome)
    msrun = SimpleNamespace(
        has_exited=lambda: not live, live_ranks=lambda: live, first_failed_rank=lambda: first_failed
    )
    monitor = supervisor._Supervisor(range(3), msrun, logs, Peers(tmp_path, 1, 0))
    return monitor.wait_for_outcome(SimpleNamespace(received=0))


@pytest.mark.parametrize(
    ("outcomes", "first_failed", "blamed"),
    [({}, 2, "rank 2 died"), ({2: Outcome(1, "")}, None, "rank 2 failed")],
)
def test_ranks_that_msrun_killed_are_not_blamed(tmp_path, outcomes, first_failed, blamed):
    status, message, _ = job_outcome(tmp_path, outcomes, [], first_failed)
    assert status == 1 and blamed in message and "last line of rank 2" in message


def test_a_rank_that_ends_long_before_the_others_ends_the_job(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_STRAGGLER_SECONDS", 0.3)
    interrupted = {1: Outcome(130, "Interrupted.", is_orderly=True)}
    assert job_outcome(tmp_path, interrupted, live=[0, 1, 2]) == Outcome(
        130, "Interrupted. (rank 1)"
    )
