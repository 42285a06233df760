"""Run a job under `msrun`, forward signals to its ranks, and report how it ended.

`msrun` alone does not forward signals, and takes half a minute to notice that a rank has died.
"""

from __future__ import annotations

import logging
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from transformer.launch.logs import JobLogs, Outcome, tail
from transformer.launch.peers import Peers
from transformer.launch.plan import Plan
from transformer.launch.processes import Msrun
from transformer.training.stop_signal import StopSignal

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
# A rank's process must be visible within this time after its log file appears.
_START_SECONDS = 3.0
# The ranks normally end together. If some are still running this long after the first has ended,
# they are waiting for that rank in a collective, and the job has failed.
_STRAGGLER_SECONDS = 50.0
# After all ranks have ended, MindSpore gets this long to release the devices.
_EXIT_SECONDS = 20.0


def run_job(plan: Plan, log_parent: Path, rank_arguments: Sequence[str]) -> Outcome:
    """Run `mindseq <rank_arguments>` on this machine's ranks, and return how the job ended."""
    logs = JobLogs.create(log_parent, plan.node_rank)
    logger.info(
        "Starting %d of %d rank(s) on %s. Their logs are in %s",
        len(plan.local_ranks),
        plan.total_ranks,
        plan.device,
        logs.folder,
    )
    peers = Peers(log_parent, plan.nodes, plan.node_rank)
    outcome = Outcome(1, f"error: the launcher of machine {plan.node_rank} stopped unexpectedly.")
    with StopSignal() as stop:
        msrun = Msrun(plan, logs, rank_arguments)
        try:
            outcome = _Supervisor(plan.local_ranks, msrun, logs, peers).wait_for_outcome(stop)
        finally:
            peers.write_heartbeat(outcome)
            msrun.kill_all()
            logs.append_outcomes(plan.local_ranks)
    if logs.results.exists():
        sys.stdout.write(logs.results.read_text())
    return outcome


class _Supervisor:
    """Monitor the ranks on this machine, and the launchers of the other machines."""

    def __init__(self, ranks: range, msrun: Msrun, logs: JobLogs, peers: Peers) -> None:
        self._ranks = ranks
        self._msrun = msrun
        self._logs = logs
        self._peers = peers
        self._start_times: dict[int, float] = {}

    def wait_for_outcome(self, stop: StopSignal) -> Outcome:
        """Poll the ranks until the job ends, forward a stop signal, and return the outcome."""
        has_forwarded_signal = False
        all_running_time = time.monotonic()  # The last time at which no rank had ended.
        while True:
            time.sleep(_POLL_SECONDS)
            if stop.received and not has_forwarded_signal:
                if not self._msrun.signal_ranks(signal.SIGTERM):
                    return Outcome(128 + stop.received, "Interrupted.")
                logger.info(
                    "The ranks will save a checkpoint and stop. Press Ctrl-C again to stop them "
                    "immediately."
                )
                has_forwarded_signal = True
            exited = self._exited_ranks()
            outcomes = {rank: self._logs.outcome(rank) for rank in self._ranks}
            self._logs.print_new_lines(self._ranks[0])

            # A rank has "ended" if it wrote an outcome. It is "dead" if it exited without one.
            ended = {rank: outcome for rank, outcome in outcomes.items() if outcome}
            dead = [rank for rank in exited if rank not in ended]
            if not ended:
                all_running_time = time.monotonic()
            are_others_stuck = time.monotonic() - all_running_time > _STRAGGLER_SECONDS
            failed = {
                rank: outcome
                for rank, outcome in ended.items()
                if are_others_stuck or not outcome.is_orderly
            }
            if len(ended) == len(self._ranks) and not failed:
                self._wait_for_ranks_to_exit()
                outcome = ended[self._ranks[0]]
                is_stopped = outcome.status and stop.received
                return outcome._replace(status=128 + stop.received) if is_stopped else outcome
            # Check the other machines first, because a failure there also makes local ranks fail.
            if peer_failure := self._peers.poll():
                return peer_failure
            if stop.received and dead:  # The signal came before the rank had anything to save.
                return Outcome(128 + stop.received, "Interrupted.")
            if dead or failed:
                return self._describe_failure(dead, failed)

    def _exited_ranks(self) -> list[int]:
        """Return the ranks whose processes have exited. A rank that is starting is not listed."""
        has_msrun_exited = self._msrun.has_exited()
        live = self._msrun.live_ranks()
        now = time.monotonic()
        for rank in self._ranks:
            if rank in live:
                # The process has been seen, so its time for starting is over.
                self._start_times[rank] = -_START_SECONDS
            elif self._logs.log(rank).exists():
                self._start_times.setdefault(rank, now)
        return [
            rank
            for rank in self._ranks
            if has_msrun_exited
            or (rank not in live and now - self._start_times.get(rank, now) > _START_SECONDS)
        ]

    def _describe_failure(self, dead: list[int], failed: dict[int, Outcome]) -> Outcome:
        """Return the outcome of the rank that failed first.

        The other ranks are not the cause, because `msrun` kills them after the first failure.
        """
        candidates = [*failed, *dead]
        first = self._msrun.first_failed_rank()
        rank = first if first is not None and first in candidates else candidates[0]
        if rank in failed and (message := failed[rank].message):
            return Outcome(failed[rank].status, f"{message} (rank {rank})" if rank else message)
        log = self._logs.log(rank) if self._logs.log(rank).exists() else self._msrun.log
        is_printed = log == self._logs.log(self._ranks[0])
        excerpt = "" if is_printed or not tail(log) else f"--- the end of {log}\n{tail(log)}\n"
        if rank in failed:
            cause = f"rank {rank} failed."
        else:
            cause = (
                f"rank {rank} died or was killed. If it ran out of memory, lower "
                "training.tokens_per_batch."
            )
        return Outcome(1, f"{excerpt}error: {cause} Its log is {log}")

    def _wait_for_ranks_to_exit(self) -> None:
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._msrun.live_ranks() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
