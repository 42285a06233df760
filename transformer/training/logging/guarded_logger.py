"""Keeping a logger that is slow or fails from harming the run."""

from __future__ import annotations

import functools
import logging
import queue
import threading
from collections.abc import Callable
from typing import Any

from transformer.config.registry import builder_of
from transformer.config.sections.monitoring import LoggerConfig
from transformer.training.logging.base_logger import Logger
from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 60.0  # for what it has still to send when the run ends
_MOST_WAITING = 10_000


class GuardedLogger:
    def __init__(self, label: str, make: Callable[[], Logger]) -> None:
        self._label, self._make = label, functools.cache(make)
        self._calls: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()
        self._failures = 0
        self._thread = threading.Thread(target=self._work, name=f"logger {label}", daemon=True)
        self._thread.start()

    @staticmethod
    def check(options: LoggerConfig) -> None:
        """Only a mistake of the user's comes through. Any other failure is reported later."""
        try:
            builder_of(options)(options).check()
        except UserError:
            raise
        except Exception as error:
            logger.debug("The logger %s failed its check: %r", options.name, error)

    def send(self, method: str, *arguments: Any) -> None:
        if self._calls.qsize() >= _MOST_WAITING:
            self._report("it cannot keep up")
        elif self._thread.is_alive():
            self._calls.put((method, arguments))

    def close(self, has_finished: bool) -> None:
        self._calls.put(("close", (has_finished,)))
        self._thread.join(PATIENCE_SECONDS)
        if self._thread.is_alive():
            logger.warning("The logger %s does not answer, and lacks the last rows.", self._label)
        elif self._failures > 1:
            logger.warning("The logger %s failed %d times in all.", self._label, self._failures)

    def _work(self) -> None:
        method = ""
        while method != "close":
            method, arguments = self._calls.get()
            try:
                getattr(self._make(), method)(*arguments)
            except (Exception, SystemExit) as error:
                self._report(" ".join(f"{type(error).__name__}: {error}".split())[:500])
                if method == "open":
                    return

    def _report(self, cause: str) -> None:
        self._failures += 1
        if self._failures == 1:
            logger.warning(
                "The logger %s failed (%s). Training goes on, and metrics.jsonl has every row.",
                self._label,
                cause,
            )
