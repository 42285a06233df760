"""Warnings about single lines, of which a large input gets only a few."""

from __future__ import annotations

import collections
import contextlib
import enum
import logging
from collections.abc import Iterator
from contextvars import ContextVar

logger = logging.getLogger(__name__)

_MOST_WARNINGS = 3  # of each kind; the other lines share one summary
_MOST_LISTED = 20  # line numbers in that summary


class LineProblem(enum.Enum):
    """Each value describes the lines in a summary."""

    CUT_OUTPUT = "whose output is cut"
    NO_TOKENS = "of which the tokenizer keeps nothing"


class LineWarnings:
    """Logs the first warnings of each kind at once, and counts the others."""

    def __init__(self) -> None:
        self._counts: collections.Counter[LineProblem] = collections.Counter()
        self._listed: dict[LineProblem, list[int]] = collections.defaultdict(list)

    def warn(self, problem: LineProblem, line_number: int, message: str) -> None:
        if problem is LineProblem.CUT_OUTPUT and _expects_cut_outputs.get():
            return
        self._counts[problem] += 1
        if self._counts[problem] <= _MOST_WARNINGS:
            logger.warning("%s", message)
        elif len(self._listed[problem]) < _MOST_LISTED:
            self._listed[problem].append(line_number)

    def log_summary(self) -> None:
        for problem, line_numbers in self._listed.items():
            total = self._counts[problem]
            unlisted = total - _MOST_WARNINGS - len(line_numbers)
            logger.warning(
                "There are %s lines %s. Those not named above are: %s%s.",
                f"{total:,}",
                problem.value,
                ", ".join(map(str, line_numbers)),
                f" and {unlisted:,} more" if unlisted else "",
            )


_current: ContextVar[LineWarnings | None] = ContextVar("line_warnings", default=None)
_expects_cut_outputs = ContextVar("expects_cut_outputs", default=False)


@contextlib.contextmanager
def line_warnings() -> Iterator[LineWarnings]:
    """Treat the lines in this block as one input. The outermost block logs the summary."""
    if outer := _current.get():
        yield outer
        return
    warnings = LineWarnings()
    token = _current.set(warnings)
    try:
        yield warnings
    finally:
        _current.reset(token)
        warnings.log_summary()


@contextlib.contextmanager
def expecting_cut_outputs() -> Iterator[None]:
    """Do not warn of cut outputs in this block, because the caller limits them on purpose."""
    token = _expects_cut_outputs.set(True)
    try:
        yield
    finally:
        _expects_cut_outputs.reset(token)
