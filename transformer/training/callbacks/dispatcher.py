"""Call the hooks of all the callbacks of a run."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from transformer.distributed.group import ProcessGroup
from transformer.training.callbacks.base import Callback
from transformer.training.callbacks.run_view import Run
from transformer.training.run_progress import RunProgress

logger = logging.getLogger(__name__)


class CallbackDispatcher:
    """Holds the callbacks by their labels, and passes `view` to each of their hooks."""

    def __init__(
        self,
        callbacks: Mapping[str, Callback],
        view: Run,
        progress: RunProgress,
        group: ProcessGroup,
    ) -> None:
        self.view = view
        self._callbacks = callbacks
        self._progress = progress
        self._group = group

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        """Call `on_start` before the block, and `on_end` after it, also after an error."""
        with contextlib.ExitStack() as stack:
            for callback in self._callbacks.values():
                callback.on_start(self.view)
                stack.callback(callback.on_end, self.view)
            yield

    def call(self, hook: str, *arguments: Any) -> None:
        """Call the method `hook` of each callback, in the order of the config."""
        for callback in self._callbacks.values():
            getattr(callback, hook)(self.view, *arguments)

    def wants_stop(self) -> bool:
        """Return whether a callback on this rank has called `run.stop`."""
        return self.view.stop_reason is not None

    def agree_on_stop(self) -> None:
        """If a callback on any rank has called `run.stop`, record its reason on every rank."""
        reasons = self._group.gather(self.view.stop_reason) if self._callbacks else []
        if reason := next(filter(None, reasons), None):
            self._progress.stop_reason = reason
            logger.info("Stopping after update %d: %s.", self._progress.update, reason)

    def state_dict(self) -> dict[str, Any]:
        return {label: callback.state_dict() for label, callback in self._callbacks.items()}
