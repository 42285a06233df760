"""Watching a job. msrun alone passes no signal on, and takes half a minute to notice a death."""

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
_START_SECONDS = 3.0  # from a rank's log being opened to its process being seen
_TOGETHER_SECONDS = 50.0  # ranks end together; after this, the others wait for one in vain
_EXIT_SECONDS = 20.0  # for MindSpore to release the devices once every rank is done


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
    outcome = Outcome(1, f"error: the launcher of machine {plan.node_rank} was ended.")
    with StopSignal() as stop:
        msrun = Msrun(plan, logs, rank_arguments)
        try:
            outcome = _Watch(plan.local_ranks, msrun, logs, peers).until_the_end(stop)
        finally:
            peers.say(outcome)
            msrun.kill_all()
            logs.append_outcomes(plan.local_ranks)
    if logs.results.exists():
        sys.stdout.write(logs.results.read_text())
    return outcome


class _Watch:
    def __init__(self, ranks: range, msrun: Msrun, logs: JobLogs, peers: Peers) -> None:
        self._ranks, self._msrun, self._logs, self._peers = ranks, msrun, logs, peers
        self._started_at: dict[int, float] = {}

    def until_the_end(self, stop: StopSignal) -> Outcome:
        is_passed_on, first_end_at = False, time.monotonic()
        while True:
            time.sleep(_POLL_SECONDS)
            if stop.received and not is_passed_on:
                if not self._msrun.signal_ranks(signal.SIGTERM):
                    return Outcome(128 + stop.received, "Interrupted.")
                logger.info("The ranks are asked to save and stop. Ctrl-C again ends them at once.")
                is_passed_on = True
            gone = self._ranks_that_are_gone()
            outcomes = {rank: self._logs.outcome(rank) for rank in self._ranks}
            self._logs.show_news(self._ranks[0])

            ended = {rank: outcome for rank, outcome in outcomes.items() if outcome}
            first_end_at = first_end_at if ended else time.monotonic()
            is_left_alone = time.monotonic() - first_end_at > _TOGETHER_SECONDS
            failed = {
                rank: one for rank, one in ended.items() if is_left_alone or not one.is_orderly
            }
            dead = [rank for rank in gone if rank not in ended]
            if len(ended) == len(self._ranks) and not failed:
                self._let_ranks_exit()
                outcome = ended[self._ranks[0]]
                is_stopped = outcome.status and stop.received
                return outcome._replace(status=128 + stop.received) if is_stopped else outcome
            if elsewhere := self._peers.failure():  # first, as it may be why our own ranks fell
                return elsewhere
            if stop.received and dead:
                return Outcome(128 + stop.received, "Interrupted.")  # it had nothing to save yet
            if dead or failed:
                return self._failure(dead, failed)

    def _ranks_that_are_gone(self) -> list[int]:
        has_exited, live, now = self._msrun.has_exited(), self._msrun.live_ranks(), time.monotonic()
        for rank in self._ranks:
            if rank in live:
                self._started_at[rank] = -_START_SECONDS
            elif self._logs.log(rank).exists():
                self._started_at.setdefault(rank, now)
        return [
            rank
            for rank in self._ranks
            if has_exited
            or (rank not in live and now - self._started_at.get(rank, now) > _START_SECONDS)
        ]

    def _failure(self, dead: list[int], failed: dict[int, Outcome]) -> Outcome:
        """The first cause. Once one rank has ended, msrun kills the rest."""
        first = self._msrun.first_failed_rank()
        rank = first if first is not None and first in (*dead, *failed) else (*failed, *dead)[0]
        if rank in failed and (message := failed[rank].message):
            return Outcome(failed[rank].status, message + f" (rank {rank})" * bool(rank))
        log = self._logs.log(rank) if self._logs.log(rank).exists() else self._msrun.log
        what = "failed" if rank in failed else "died or was killed, perhaps for lack of memory"
        is_shown = log == self._logs.log(self._ranks[0])
        excerpt = "" if is_shown or not tail(log) else f"--- the end of {log}\n{tail(log)}\n"
        advice = "" if rank in failed else " If so, lower training.tokens_per_batch."
        return Outcome(1, f"{excerpt}error: rank {rank} {what}.{advice} Its log is {log}")

    def _let_ranks_exit(self) -> None:
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._msrun.live_ranks() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
