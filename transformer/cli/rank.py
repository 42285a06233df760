"""The program that msrun starts. It runs `mindseq <arguments>` as a rank or as the scheduler."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from pathlib import Path

from transformer.cli.main import run_command
from transformer.distributed.child_processes import die_with_parent
from transformer.launch.logs import LOGS_VARIABLE, JobLogs, Outcome
from transformer.launch.processes import NODE_RANK_VARIABLE


def main() -> None:
    """Run the command, and write its outcome to a file that the launcher reads."""
    die_with_parent()
    if os.environ["MS_ROLE"] == "MS_SCHED":
        # msrun starts a scheduler on every machine where the master's address is local. Only the
        # scheduler on machine 0 is needed.
        if os.environ[NODE_RANK_VARIABLE] == "0":
            _, message = run_command(sys.argv[1:])
            print(message, file=sys.stderr)
        return
    rank = int(os.environ["RANK_ID"])
    logs = JobLogs(Path(os.environ[LOGS_VARIABLE]))
    try:
        with contextlib.ExitStack() as stack:
            if rank == 0:
                results = stack.enter_context(logs.results.open("w"))
                stack.enter_context(contextlib.redirect_stdout(results))
            status, message = run_command(sys.argv[1:])
        outcome = Outcome(status, message, is_orderly=status == 0 or status > 128)
    except Exception:
        traceback.print_exc()
        outcome = Outcome(1, "")
    # The status is reported in a file. If this process exited with a non-zero status, msrun would
    # kill the other ranks, which may still be saving.
    logs.write_outcome(rank, outcome)
    if not outcome.is_orderly:
        os._exit(outcome.status)  # In a normal exit, MindSpore would wait for the other ranks.


if __name__ == "__main__":
    main()
