"""Tests of the heartbeats between the launchers of several machines."""

from types import SimpleNamespace

import pytest

from transformer.launch import peers
from transformer.launch.logs import Outcome
from transformer.launch.peers import Peers


@pytest.fixture
def wait(monkeypatch):
    """Return a function that advances a fake clock while the given launchers poll.

    The function returns the result of the first launcher's last poll.
    """
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, time=lambda: clock.now)
    monkeypatch.setattr(peers, "time", clock)

    def wait(seconds, *launchers, step=3):
        for _ in range(seconds // step):
            clock.now += step
            outcomes = [launcher.poll() for launcher in launchers]
        return outcomes[0]

    return wait


def test_a_machine_that_falls_silent_ends_the_job_within_a_minute(tmp_path, wait):
    first = Peers(tmp_path, 2, 0)
    assert wait(90, first) is None  # The second launcher has not started yet.
    assert wait(90, first, Peers(tmp_path, 2, 1)) is None
    assert wait(30, first) is None
    assert "machine 1 has not responded" in wait(24, first).message


def test_a_stall_of_the_shared_storage_does_not_end_the_job(tmp_path, wait):
    first, second = Peers(tmp_path, 2, 0), Peers(tmp_path, 2, 1)
    assert wait(9, second, first) is None
    assert wait(300, first, step=300) is None


def test_outcomes_of_earlier_jobs_and_orderly_stops_are_not_failures(tmp_path, wait):
    Peers(tmp_path, 2, 1).write_heartbeat(Outcome(1, "an earlier job"))
    first, second = Peers(tmp_path, 2, 0), Peers(tmp_path, 2, 1)
    assert wait(90, first) is None
    second.write_heartbeat(Outcome(143, "saved and stopped", is_orderly=True))
    assert wait(90, first) is None
    second.write_heartbeat(Outcome(2, "a mistake"))
    assert wait(3, first) == Outcome(2, "a mistake")
