"""Start `msrun`, and track the processes that it starts.

The ranks leave msrun's Unix process group, so a signal to that group does not reach them. This
module therefore tracks each process separately.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from transformer.distributed.child_processes import (
    TIMEOUT_VARIABLES,
    VISIBLE_NPUS,
    child_environment,
    die_with_parent,
    raise_open_file_limit,
)
from transformer.launch.cores import bind
from transformer.launch.logs import LOGS_VARIABLE, JobLogs, tail
from transformer.launch.plan import Plan
from transformer.runtime.chips import THREADS_VARIABLE, usable_cores

NODE_RANK_VARIABLE = "MINDSEQ_NODE_RANK"
_JOIN_SECONDS = 1800  # The launchers of all machines must be started within this time.


def msrun_command(plan: Plan, log_folder: Path, rank_arguments: Sequence[str]) -> list[str]:
    """Return the `msrun` command that runs `mindseq <rank_arguments>` on each local rank."""
    options = {
        "worker_num": plan.total_ranks,
        "local_worker_num": len(plan.local_ranks),
        "node_rank": plan.node_rank,
        "master_addr": plan.master_addr,
        "master_port": plan.master_port,
        "log_dir": log_folder,
        "join": True,
        "cluster_time_out": _JOIN_SECONDS,
        # No rank has this number, so msrun prints no log. The launcher prints the log itself.
        "tail_worker_log": plan.total_ranks,
    }
    if plan.rank_table:
        options["rank_table_file"] = plan.rank_table
    flags = [f"--{name}={value}" for name, value in options.items()]
    task = ["python", "-m", "transformer.cli.rank", *rank_arguments]
    return [sys.executable, "-m", "mindspore.parallel.cluster.run", *flags, *task]


def rank_environment(plan: Plan, log_folder: Path) -> dict[str, str]:
    """Return the environment variables for `msrun`, which the ranks inherit."""
    cores_per_rank = max(1, usable_cores() // len(plan.local_ranks))
    if plan.cores:
        cores_per_rank = min(cores_per_rank, *map(len, plan.cores))
    threads = os.environ.get(THREADS_VARIABLE) or str(cores_per_rank)
    environment = {
        **TIMEOUT_VARIABLES,
        **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads),
        **child_environment(),  # The user's variables override the defaults above.
        THREADS_VARIABLE: threads,
        LOGS_VARIABLE: str(log_folder),
        NODE_RANK_VARIABLE: str(plan.node_rank),
        "PATH": os.pathsep.join([str(_python_folder(log_folder)), os.getenv("PATH", "")]),
    }
    if plan.npus:
        environment[VISIBLE_NPUS] = ",".join(map(str, plan.npus))
    # Another launcher may have set these variables, and MindSpore would use the wrong values.
    for name in ("MS_ROLE", "RANK_ID", "RANK_TABLE_FILE", "MINDSPORE_HCCL_CONFIG_PATH"):
        environment.pop(name, None)
    return environment


class Msrun:
    """A running `msrun` process and its descendants. Creating this object starts `msrun`."""

    def __init__(self, plan: Plan, logs: JobLogs, rank_arguments: Sequence[str]) -> None:
        self.log = logs.folder / "msrun.log"
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                msrun_command(plan, logs.folder, rank_arguments),
                env=rank_environment(plan, logs.folder),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                # Ctrl-C must not reach msrun, because msrun would kill the ranks.
                start_new_session=True,
                preexec_fn=_before_msrun,
            )
        self._cores = dict(zip(plan.local_ranks, plan.cores or ()))
        self._descendants: set[psutil.Process] = set()
        self._ranks: dict[int, psutil.Process] = {}

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def live_ranks(self) -> dict[int, psutil.Process]:
        """Look for new descendants of `msrun`, and return the process of each running rank.

        A new rank is bound to its cores here, while it is still importing MindSpore.
        """
        if not self.has_exited():
            with contextlib.suppress(psutil.Error):
                msrun = psutil.Process(self._process.pid)
                self._descendants.update(msrun.children(recursive=True))
                for child in set(msrun.children()) - set(self._ranks.values()):
                    if (rank := rank_of(child)) is not None:
                        self._ranks[rank] = child
                        if rank in self._cores:
                            bind(child, self._cores[rank])
        self._descendants = set(filter(_is_alive, self._descendants))
        return {rank: process for rank, process in self._ranks.items() if _is_alive(process)}

    def first_failed_rank(self) -> int | None:
        """Return the rank whose failure made `msrun` kill the other ranks, or None."""
        match = re.search(r"Worker process (\d+) exit with exception", tail(self.log))
        rank_of_pid = {process.pid: rank for rank, process in self._ranks.items()}
        return rank_of_pid.get(int(match[1])) if match else None

    def signal_ranks(self, signal_number: int) -> bool:
        """Send a signal to every running rank. Return False if no rank is running."""
        ranks = self.live_ranks().values()
        for process in ranks:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal_number)
        return bool(ranks)

    def kill_all(self) -> None:
        """Kill `msrun` and all its descendants, and wait for them to exit."""
        self._process.send_signal(signal.SIGSTOP)  # Stop msrun from starting more processes.
        self.live_ranks()  # This call updates the set of descendants.
        for process in self._descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.kill()
        self._process.wait()
        psutil.wait_procs(self._descendants, timeout=5)


def rank_of(process: psutil.Process) -> int | None:
    """Return the rank that a process runs, or None if the process is not an `msrun` worker."""
    with contextlib.suppress(psutil.Error, OSError):  # The process may have exited.
        variables = process.environ()
        if variables.get("MS_ROLE") == "MS_WORKER":
            return int(variables["RANK_ID"])
    return None


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _before_msrun() -> None:
    """Prepare the forked child process just before it executes `msrun`."""
    die_with_parent()
    raise_open_file_limit()


def _python_folder(log_folder: Path) -> Path:
    """Return a folder in which `python` is the current interpreter.

    `msrun` starts the first `python` on the PATH, so the launcher puts this folder first. If no
    such folder exists, write a wrapper script into `log_folder`.
    """
    sibling = Path(sys.executable).with_name("python")
    if sibling.exists() and sibling.samefile(sys.executable):
        return sibling.parent
    script = log_folder / "python"
    script.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    script.chmod(0o755)
    return log_folder
