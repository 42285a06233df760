"""Run a logger in a separate thread, so that a slow or failing logger cannot harm the run."""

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

CLOSE_TIMEOUT_SECONDS = 60.0  # At its end, a run waits this long for a logger's queued calls.
_MAX_QUEUED_CALLS = 10_000


class GuardedLogger:
    """Queue the calls to a logger, run them in a thread, and turn its errors into warnings."""

    def __init__(self, label: str, create_logger: Callable[[], Logger]) -> None:
        self._label = label
        # The thread creates the logger on first use, so an error in its constructor is caught too.
        self._get_logger = functools.cache(create_logger)
        self._calls: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()
        self._failures = 0
        self._thread = threading.Thread(target=self._run_calls, name=f"logger {label}", daemon=True)
        self._thread.start()

    @staticmethod
    def check(options: LoggerConfig) -> None:
        """Run the `check` of the logger that `options` describes.

        Only a UserError is raised. Any other failure is reported later, when the logger is used.
        """
        try:
            builder_of(options)(options).check()
        except UserError:
            raise
        except Exception as error:
            logger.debug("The logger %s failed its check: %r", options.name, error)

    def send(self, method: str, *arguments: Any) -> None:
        """Queue a call of the logger's `method`. If the queue is full, drop the call."""
        if self._calls.qsize() >= _MAX_QUEUED_CALLS:
            self._record_failure("it is too slow, so some rows are not sent to it")
        elif self._thread.is_alive():
            self._calls.put((method, arguments))

    def close(self, has_finished: bool) -> None:
        """Close the logger, and wait a limited time for its queued calls."""
        self._calls.put(("close", (has_finished,)))
        self._thread.join(CLOSE_TIMEOUT_SECONDS)
        if self._thread.is_alive():
            logger.warning(
                "The logger %s does not answer, so it has not received the last metrics. They are "
                "in metrics.jsonl.",
                self._label,
            )
        elif self._failures > 1:
            logger.warning("The logger %s failed %d times in total.", self._label, self._failures)

    def _run_calls(self) -> None:
        """Run the queued calls until the logger is closed, or until its `open` fails."""
        method = ""
        while method != "close":
            method, arguments = self._calls.get()
            try:
                getattr(self._get_logger(), method)(*arguments)
            except (Exception, SystemExit) as error:
                single_line = " ".join(f"{type(error).__name__}: {error}".split())
                self._record_failure(single_line[:500])
                if method == "open":
                    return

    def _record_failure(self, cause: str) -> None:
        """Count a failure. Only the first failure gives a warning."""
        self._failures += 1
        if self._failures == 1:
            logger.warning(
                "The logger %s failed (%s). Training continues, and metrics.jsonl has every row.",
                self._label,
                cause,
            )
