"""What a run folder holds for its report. It may be read while the run writes."""

from __future__ import annotations

import contextlib
import json
import math
import re
from typing import Any

from transformer.data.prepared import REPORT
from transformer.data.report import describe
from transformer.training.run_folder import RunFolder, read_rows

Points = list[tuple[int, float]]  # an update and a value


class Records:
    def __init__(self, run: RunFolder, title: str) -> None:
        self.title, self.is_finished = title, run.was_finished()
        rows = read_rows(run.metrics)
        self.training = [row for row in rows if "loss" in row]
        self.validation = [row for row in rows if "valid_loss" in row]
        # Of each origin the newest.
        self.samples = list({row.get("origin"): row for row in read_rows(run.samples)}.values())
        self.config = self.data_report = ""
        with contextlib.suppress(OSError):
            self.config = without_passwords(run.config.read_text("utf-8", "replace"))
        with contextlib.suppress(
            OSError, ValueError, KeyError, TypeError
        ):  # it may have been removed
            self.data_report = describe(json.loads((run.data / REPORT).read_bytes()))

    def series(self, key: str) -> Points:
        rows = (row for row in (*self.training, *self.validation) if _is_number(row.get(key)))
        return [(row["update"], row[key]) for row in rows]

    def speeds(self) -> Points:
        """Tokens a second between rows."""
        return [
            (
                row["update"],
                (row["tokens"] - before["tokens"]) / (row["seconds"] - before["seconds"]),
            )
            for before, row in zip(self.training, self.training[1:])
            if row["seconds"] > before["seconds"]
        ]

    def skips(self) -> Points:
        """The loss scale at each row since whose predecessor an update was skipped."""
        counts = [0, *(row["skipped"] for row in self.training)]
        rows = (row for row, before in zip(self.training, counts) if row["skipped"] > before)
        return [(row["update"], row["loss_scale"]) for row in rows]

    def suite_keys(self) -> list[str]:
        keys = (key for row in self.validation for key in row)
        return [
            key for key in dict.fromkeys(keys) if re.match("(eval|gauntlet)/.*(?<!_fdiff)$", key)
        ]


def without_passwords(text: str) -> str:
    """A report or a logger's page is seen by others."""
    return re.sub(r"(://)[^/\s@\"]+@", r"\1***@", text)


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and math.isfinite(value)
