"""Tests of how the launcher binds ranks to cores."""

import os
import sys
import time

import pytest

from transformer import UserError
from transformer.launch import cores, processes
from transformer.launch.logs import JobLogs
from transformer.launch.plan import LaunchRequest, make_plan


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Simulate two NUMA nodes with two cores each. Thread n shares a core with thread n + 4."""
    for core in range(8):
        (tmp_path / f"cpu{core}/node{core % 2}").mkdir(parents=True)
        (tmp_path / f"cpu{core}/topology").mkdir()
        siblings = f"{core % 4},{core % 4 + 4}\n"
        (tmp_path / f"cpu{core}/topology/thread_siblings_list").write_text(siblings)
    monkeypatch.setattr(cores, "_CORES_FOLDER", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("auto", [[0, 2, 4, 6], [1, 3, 5, 7]]),
        ("auto", [[0, 4], [2, 6], [1, 5], [3, 7]]),
        ("0-2,7:3", [[0, 1, 2, 7], [3]]),
    ],
)
def test_each_rank_gets_whole_cores_of_one_node_or_the_listed_cores(host, setting, expected):
    assert make_plan(LaunchRequest("cpu", len(expected), bind_cores=setting)).cores == expected


@pytest.mark.parametrize(
    ("setting", "ranks", "fragment"),
    [("auto", 9, "only 8"), ("0-3", 2, "1 list"), ("0:8", 2, "core 8"), ("3-1", 1, "such as")],
)
def test_a_binding_that_cannot_work_is_refused(host, setting, ranks, fragment):
    with pytest.raises(UserError, match=fragment):
        make_plan(LaunchRequest("cpu", ranks, bind_cores=setting))


def test_the_process_of_a_rank_is_bound(monkeypatch, tmp_path):
    core = max(os.sched_getaffinity(0))
    fake_msrun = [
        "sh",
        "-c",
        'MS_ROLE=MS_WORKER RANK_ID=0 "$0" -c "import time; time.sleep(60)"; :',
    ]
    monkeypatch.setattr(processes, "msrun_command", lambda *inputs: [*fake_msrun, sys.executable])
    plan = make_plan(LaunchRequest("cpu", 1, bind_cores=str(core)))
    msrun = processes.Msrun(plan, JobLogs(tmp_path), [])
    try:
        while not (ranks := msrun.live_ranks()) and not msrun.has_exited():
            time.sleep(0.02)
        assert os.sched_getaffinity(ranks[0].pid) == {core}
    finally:
        msrun.kill_all()
