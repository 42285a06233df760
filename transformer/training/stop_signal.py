"""Turning Ctrl-C and SIGTERM into a wish that the loop grants between two updates."""

from __future__ import annotations

import signal
import threading
import time
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_REPEAT_SECONDS = 1.0  # one key press can arrive twice, from the terminal and from a wrapper


class StopSignal:
    """While entered, the first signal is only noted, and a later Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.received = 0
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> StopSignal:
        if threading.current_thread() is threading.main_thread():
            # A closed terminal is a request to stop too, except under nohup.
            hears_hangup = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
            numbers = (*_SIGNALS, signal.SIGHUP) if hears_hangup else _SIGNALS
            self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: object) -> None:
        if not self.received:
            self.received, self._received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _REPEAT_SECONDS:
            raise KeyboardInterrupt
