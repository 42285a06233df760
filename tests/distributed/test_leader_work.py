"""Tests of the work that only rank 0 does, with threads in place of the ranks."""

import contextlib
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from transformer import RunError
from transformer.distributed import leader_link
from transformer.distributed.group import MultiProcessGroup

RANKS = 3


class Job:
    """Ranks whose `gather` records which of them are inside a collective."""

    def __init__(self):
        self.in_collective = set()
        self._values = [None] * RANKS
        self._barrier = threading.Barrier(RANKS, timeout=30)

    def run(self, program):
        with ThreadPoolExecutor(RANKS) as threads:
            return list(threads.map(lambda rank: self._run_rank(rank, program), range(RANKS)))

    def _run_rank(self, rank, program):
        def gather(value):
            self.in_collective.add(rank)
            self._values[rank] = value
            self._barrier.wait()
            values = list(self._values)
            self.in_collective.remove(rank)
            self._barrier.wait()
            return values

        link = leader_link.link_ranks(rank, RANKS, gather, "127.0.0.1")
        try:
            return program(MultiProcessGroup(rank, RANKS, gather, link))
        finally:
            link.close()


def test_the_leader_works_on_the_calling_thread_while_no_rank_is_in_a_collective():
    job = Job()

    def program(group):
        caller = threading.current_thread()

        def work():
            time.sleep(0.1)
            return [threading.current_thread() is caller, sorted(job.in_collective)]

        return [group.run_on_leader(work) for _ in range(3)]

    assert job.run(program) == [[[True, []]] * 3] * RANKS


def test_every_rank_gets_the_error_of_the_leader_and_can_go_on():
    def fail():
        raise RunError("the disk is full")

    def program(group):
        with pytest.raises(RunError, match="the disk is full"):
            group.run_on_leader(fail)
        return group.run_on_leader(lambda: group.rank)

    assert Job().run(program) == [0] * RANKS


def test_a_rank_that_cannot_connect_warns_and_waits_in_the_collective(monkeypatch, caplog):
    def refuse(*arguments):
        raise ConnectionRefusedError("a firewall")

    monkeypatch.setattr(socket, "create_connection", refuse)
    monkeypatch.setattr(leader_link, "_CONNECT_SECONDS", 0.1)
    assert Job().run(lambda group: group.run_on_leader(lambda: "done")) == ["done"] * RANKS
    assert "cannot connect to rank 0" in caplog.text


@pytest.mark.parametrize("is_caught", [False, True])
def test_the_leader_starts_no_collective_after_it_alone_failed_in_a_procedure(is_caught):
    gather, restore = mock.Mock(), mock.Mock()
    group = MultiProcessGroup(0, RANKS, gather, mock.Mock())
    group.offer("step", mock.Mock(side_effect=MemoryError))
    group.offer("restore", restore)

    def work():
        with contextlib.suppress(MemoryError) if is_caught else contextlib.nullcontext():
            try:
                group.call_everywhere("step")
            finally:
                group.call_everywhere("restore")

    with pytest.raises(MemoryError):
        group.run_on_leader(work)
    gather.assert_called_once_with({"call": "step", "arguments": ()})
    restore.assert_not_called()


def test_the_ranks_go_on_after_a_procedure_has_refused_on_all_of_them():
    def program(group):
        group.offer("refuse", mock.Mock(side_effect=RunError("not a number")))
        group.offer("rank", lambda: group.rank)

        def work():
            with pytest.raises(RunError):
                group.call_everywhere("refuse")
            return group.call_everywhere("rank")

        return group.run_on_leader(work)

    assert Job().run(program) == [0] * RANKS


def test_an_unexpected_error_of_the_leader_ends_the_wait_that_has_no_time_limit():
    link = mock.Mock()
    with pytest.raises(SystemExit):
        MultiProcessGroup(0, RANKS, mock.Mock(), link).run_on_leader(sys.exit)
    link.release_ranks.assert_called_once()
