"""The protocol between `speed.py` and its workers.

`speed.py` sends an empty line to start a round. The worker then works, and answers with its
measurements as one line of JSON.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any


class WorkerProcess:
    """A worker process, as `speed.py` controls it.

    The process is suspended between its rounds, so that its spinning threads do not slow down the
    other workers.
    """

    def __init__(self, command: list[str], environment: dict[str, str], log: Path) -> None:
        self.rates: list[float] = []
        self.last_report: dict[str, Any] = {}
        self._log = log
        started = time.perf_counter()
        with log.open("w") as errors:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env={**os.environ, **environment},
            )
        self._read_report()
        self.start_seconds = time.perf_counter() - started

    def run_round(self) -> None:
        self._process.send_signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # `_read_report` then shows the worker's log.
            print(file=self._process.stdin, flush=True)
        self._read_report()
        self.rates.append(self.last_report["rate"])

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _read_report(self) -> None:
        """Wait for the worker's next report, and then suspend the worker."""
        if not (line := self._process.stdout.readline()):
            log = self._log.read_text()[-3000:]
            sys.exit(f"{self._process.args} failed with status {self._process.wait()}:\n{log}")
        self.last_report = json.loads(line)
        self._process.send_signal(signal.SIGSTOP)


def peak_gigabytes(process_id: int) -> float:
    # getrusage is not used, because a process inherits that peak from its parent.
    peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process_id}/status").read_text())
    return int(peak[1]) * 1024e-9


class RoundTimer:
    """Times the rounds inside a worker, and reports them to `speed.py`.

    The first `warm_up` pieces of work do not count in a round. A round lasts at least `seconds`.
    """

    def __init__(self, warm_up: int, seconds: float) -> None:
        self._report_stream = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # Send everything that a library prints to the log.
        self._warm_up = warm_up
        self._seconds = seconds
        self._work_done = 0.0
        self._started = time.perf_counter()

    def record(self, amount: float, **details: Any) -> None:
        """Count a finished piece of work. At the end of a round, report and wait for the next."""
        self._work_done += amount
        self._warm_up -= 1
        seconds = time.perf_counter() - self._started
        if self._warm_up == 0 or (self._warm_up < 0 and seconds >= self._seconds):
            report = {
                "rate": self._work_done / seconds,
                "gigabytes": peak_gigabytes(os.getpid()),
                **details,
            }
            print(json.dumps(report), file=self._report_stream, flush=True)
            if not sys.stdin.readline():
                os._exit(0)
            self._work_done = 0.0
            self._started = time.perf_counter()
