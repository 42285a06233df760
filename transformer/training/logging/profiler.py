"""Record a profiler trace of the updates that `runtime.profile` names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from transformer.config.schema import ProfileConfig
from transformer.runtime.device import profiling


class UpdateProfiler(contextlib.ExitStack):
    """Profiles a range of updates. Leaving this context ends a trace that is still running."""

    def __init__(self, window: ProfileConfig | None, folder: Path) -> None:
        super().__init__()
        self._window = window
        self._folder = folder

    @contextlib.contextmanager
    def around(self, update: int) -> Iterator[None]:
        """Start the trace before the first update of the range, and end it after the last."""
        window = self._window
        if window and update == window.first_update:
            self.enter_context(profiling(self._folder))
        yield
        if window and update == window.first_update + window.updates - 1:
            self.close()
