"""How sides take turns: the referee's end, and a side's end. Each speaks a line of JSON."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any


class Side:
    """A process that is frozen except in its turns, so that no spinning thread slows another."""

    def __init__(self, command: list[str], variables: dict[str, str], log: Path) -> None:
        self.rates: list[float] = []
        self.last: dict[str, Any] = {}
        self._log, started = log, time.perf_counter()
        with log.open("w") as errors:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env={**os.environ, **variables},
            )
        self._wait()
        self.start_seconds = time.perf_counter() - started

    def take_turn(self) -> None:
        self._process.send_signal(signal.SIGCONT)
        print(file=self._process.stdin, flush=True)
        self._wait()
        self.rates.append(self.last["rate"])

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _wait(self) -> None:
        if not (line := self._process.stdout.readline()):
            sys.exit(f"{self._process.args} failed:\n{self._log.read_text()[-3000:]}")
        self.last = json.loads(line)
        self._process.send_signal(signal.SIGSTOP)


class RotaryCosSin:
    """A side calls `record` after each piece of work. The first `warm_up` are not timed."""

    def __init__(self, warm_up: int, seconds: float) -> None:
        self._answers = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # whatever a library prints goes to the log
        self._warm_up, self._seconds = warm_up, seconds
        self._done, self._started = 0.0, time.perf_counter()

    def record(self, amount: float, **details: Any) -> None:
        self._done += amount
        self._warm_up -= 1
        seconds = time.perf_counter() - self._started
        if self._warm_up == 0 or (self._warm_up < 0 and seconds >= self._seconds):
            # Not getrusage, whose peak a process inherits from its parent.
            peak = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
            answer = {"rate": self._done / seconds, "gigabytes": int(peak[1]) * 1024e-9, **details}
            print(json.dumps(answer), file=self._answers, flush=True)
            if not sys.stdin.readline():
                os._exit(0)
            self._done, self._started = 0.0, time.perf_counter()
