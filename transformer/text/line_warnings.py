"""Warn about single input lines, without flooding the log when the input is large."""

from __future__ import annotations

import collections
import contextlib
import enum
import logging
from collections.abc import Iterator
from contextvars import ContextVar

logger = logging.getLogger(__name__)

_MAX_WARNINGS = 3  # Each problem gets this many warnings. Further lines share one summary.
_MAX_LISTED_LINES = 20  # The summary lists at most this many line numbers.


class LineProblem(enum.Enum):
    """A problem that a line can have. Each value completes the phrase "There are N lines ..."."""

    CUT_OUTPUT = "whose output is cut"
    NO_TOKENS = "whose text the tokenizer removes completely"


class LineWarnings:
    """Logs the first few warnings of each problem immediately, and counts the rest."""

    def __init__(self) -> None:
        self._counts: collections.Counter[LineProblem] = collections.Counter()
        self._summary_line_numbers: dict[LineProblem, list[int]] = collections.defaultdict(list)

    def warn(self, problem: LineProblem, line_number: int, message: str) -> None:
        """Log `message`, or keep the line for the summary if enough warnings were logged."""
        if problem is LineProblem.CUT_OUTPUT and _expects_cut_outputs.get():
            return
        self._counts[problem] += 1
        if self._counts[problem] <= _MAX_WARNINGS:
            logger.warning("%s", message)
        elif len(self._summary_line_numbers[problem]) < _MAX_LISTED_LINES:
            self._summary_line_numbers[problem].append(line_number)

    def log_summary(self) -> None:
        """Log one summary for each problem that occurred on more lines than were reported."""
        for problem, line_numbers in self._summary_line_numbers.items():
            total = self._counts[problem]
            unlisted = total - _MAX_WARNINGS - len(line_numbers)
            logger.warning(
                "There are %s lines %s. Besides the lines reported above, they are: %s%s.",
                f"{total:,}",
                problem.value,
                ", ".join(map(str, line_numbers)),
                f" and {unlisted:,} more" if unlisted else "",
            )


_active_warnings: ContextVar[LineWarnings | None] = ContextVar("line_warnings", default=None)
_expects_cut_outputs = ContextVar("expects_cut_outputs", default=False)


@contextlib.contextmanager
def line_warnings() -> Iterator[LineWarnings]:
    """Count the line warnings of a `with` block together. The outermost block logs the summary."""
    if outer := _active_warnings.get():
        yield outer
        return
    warnings = LineWarnings()
    token = _active_warnings.set(warnings)
    try:
        yield warnings
    finally:
        _active_warnings.reset(token)
        warnings.log_summary()


@contextlib.contextmanager
def expecting_cut_outputs() -> Iterator[None]:
    """Do not warn about truncated outputs in a `with` block that limits their length on purpose."""
    token = _expects_cut_outputs.set(True)
    try:
        yield
    finally:
        _expects_cut_outputs.reset(token)
