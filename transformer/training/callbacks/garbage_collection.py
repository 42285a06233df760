"""The callback that runs Python's garbage collector on all ranks at the same time."""

from __future__ import annotations

import gc
from typing import TYPE_CHECKING

from transformer.training.callbacks.base import PeriodicCallback

if TYPE_CHECKING:
    from transformer.training.callbacks.run_view import Run


class ScheduledGarbageCollection(PeriodicCallback):
    """Replace Python's automatic garbage collection with a collection at fixed intervals.

    All ranks then collect after the same update, so no rank has to wait for another one.
    """

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._was_enabled = gc.isenabled()
        gc.disable()

    def on_update(self, run: Run) -> None:
        gc.disable()  # Compiling a graph may have enabled the collector again.
        if self.claim_if_due(run):
            gc.collect()

    def on_end(self, run: Run) -> None:
        if self._was_enabled:
            gc.enable()
