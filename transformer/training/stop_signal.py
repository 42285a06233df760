"""Stop after the current update on SIGINT or SIGTERM."""

from __future__ import annotations

import signal
import threading
import time
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_REPEAT_SECONDS = 1.0  # One key press can arrive twice: from the terminal and from a wrapper.


class StopSignal:
    """A context in which the first signal is only recorded, and a second Ctrl-C interrupts at once.

    `received` is the number of the first signal, or 0.
    """

    def __init__(self) -> None:
        self.received = 0
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> StopSignal:
        if threading.current_thread() is threading.main_thread():
            # A closed terminal is a request to stop too, except under nohup.
            handles_hangup = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
            numbers = (*_SIGNALS, signal.SIGHUP) if handles_hangup else _SIGNALS
            self._previous = {number: signal.signal(number, self._record) for number in numbers}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _record(self, number: int, frame: object) -> None:
        if not self.received:
            self.received = number
            self._received_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _REPEAT_SECONDS:
            raise KeyboardInterrupt
