"""What a run folder holds for its report. It may be read while the run writes."""

from __future__ import annotations

import contextlib
import json
import logging
import re
from pathlib import Path
from typing import Any

from transformer.data.prepare.report import describe
from transformer.data.prepared import REPORT
from transformer.training.run_folder import RunFolder, read_rows

logger = logging.getLogger(__name__)

_TRAINING_FIELDS = ("loss", "tokens", "seconds", "skipped", "loss_scale")
_VALIDATION_FIELDS = ("valid_loss", "bleu")
_LARGEST = 1e100  # an axis overflows near the largest float

Points = list[tuple[int, float]]  # an update and a value


class Records:
    def __init__(self, run: RunFolder, title: str) -> None:
        self.title, self.is_finished = title, run.was_finished()
        rows = [row for row in read_rows(run.metrics) if _is_number(row["update"])]
        training = [row for row in rows if "loss" in row or "tokens" in row]
        validation = [row for row in rows if "valid_loss" in row or "valid_set" in row]
        self.training = [_with_numbers(row, _TRAINING_FIELDS) for row in training]
        self.validation = [
            {"valid_set": None, **_with_numbers(row, _VALIDATION_FIELDS)} for row in validation
        ]
        damaged = sum(_is_damaged(row, _TRAINING_FIELDS) for row in training)
        damaged += sum(_is_damaged(row, _VALIDATION_FIELDS) for row in validation)
        _warn_about_damage(run.metrics, damaged)
        groups = read_rows(run.samples)
        whole_groups = list(filter(_has_samples, groups))
        _warn_about_damage(run.samples, len(groups) - len(whole_groups))
        # Of each origin the newest.
        self.samples = list({row["origin"]: row for row in whole_groups}.values())
        self.config = self.data_report = ""
        with contextlib.suppress(OSError):
            self.config = without_passwords(run.config.read_text("utf-8", "replace"))
        with contextlib.suppress(
            OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError
        ):  # it may have been removed
            self.data_report = describe(json.loads((run.data / REPORT).read_bytes()))

    def series(self, key: str) -> Points:
        rows = (row for row in (*self.training, *self.validation) if _is_number(row.get(key)))
        return [(row["update"], row[key]) for row in rows]

    def speeds(self) -> Points:
        """Tokens a second between rows."""
        rows = self._training_rows_with("tokens", "seconds")
        return [
            (
                row["update"],
                (row["tokens"] - before["tokens"]) / (row["seconds"] - before["seconds"]),
            )
            for before, row in zip(rows, rows[1:])
            if row["seconds"] > before["seconds"]
        ]

    def skips(self) -> Points:
        """The loss scale at each row since whose predecessor an update was skipped."""
        rows = self._training_rows_with("skipped", "loss_scale")
        counts = [0, *(row["skipped"] for row in rows)]
        later = (row for row, before in zip(rows, counts) if row["skipped"] > before)
        return [(row["update"], row["loss_scale"]) for row in later]

    def _training_rows_with(self, *fields: str) -> list[dict[str, Any]]:
        return [row for row in self.training if all(row[field] is not None for field in fields)]

    def suite_keys(self) -> list[str]:
        keys = (key for row in self.validation for key in row)
        return [
            key
            for key in dict.fromkeys(keys)
            if re.match("(eval|gauntlet|valid)/.*(?<!_fdiff)$", key)
        ]


def without_passwords(text: str) -> str:
    """A report or a logger's page is seen by others."""
    return re.sub(r"(://)[^/\s@\"]+@", r"\1***@", text)


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and abs(value) < _LARGEST


def _with_numbers(row: dict[str, Any], fields: tuple[str, ...]) -> dict[str, Any]:
    """A copy of `row` in which each of `fields` is a number or None."""
    return {
        **row,
        **{field: row[field] if _is_number(row.get(field)) else None for field in fields},
    }


def _is_damaged(row: dict[str, Any], fields: tuple[str, ...]) -> bool:
    """Null is no damage: training writes it for a value that is not finite."""
    return not all(
        field in row and (row[field] is None or _is_number(row[field])) for field in fields
    )


def _has_samples(row: dict[str, Any]) -> bool:
    if not (isinstance(row.get("origin"), str) and isinstance(row.get("samples"), list)):
        return False
    return all(
        isinstance(sample, dict)
        and isinstance(sample.get("references"), list)
        and all(
            isinstance(text, str)
            for text in (sample.get("source"), sample.get("translation"), *sample["references"])
        )
        for sample in row["samples"]
    )


def _warn_about_damage(file: Path, rows: int) -> None:
    if rows:
        logger.warning(
            "%s has %d rows in which a field is missing or has a wrong type. The report leaves "
            "out what it cannot read.",
            file,
            rows,
        )
