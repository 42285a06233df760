"""The results of the doctor's checks, and their text and JSON forms."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any


class Skipped(Exception):
    """Raised by a check that does not apply to this device or config, with the reason."""


class Mismatch(Exception):
    """Raised by a check that ran and got a wrong result."""


@dataclass(frozen=True)
class CheckResult:
    """The result of one check."""

    name: str
    status: str  # This is "passed", "failed" or "skipped".
    detail: str
    remedy: str | None = None  # For a failed check, this is the setting that avoids the failure.


@dataclass(frozen=True)
class Report:
    """A description of this machine, and the result of every check."""

    environment: dict[str, Any]
    checks: list[CheckResult]

    @property
    def failures(self) -> list[CheckResult]:
        return [check for check in self.checks if check.status == "failed"]

    def as_json(self) -> dict[str, Any]:
        return {"ok": not self.failures, **asdict(self)}

    def checks_as_text(self) -> str:
        lines = []
        for check in self.checks:
            status = check.status.upper() if check.remedy else check.status
            lines.append(f"{status:8}{check.name}: {check.detail}")
            if check.remedy:
                lines.append(f"{'':8}To avoid this failure: {check.remedy}")
        return "\n".join(lines)


def environment_as_text(environment: dict[str, Any]) -> str:
    """Return one line for each entry of `environment` that has a value."""
    known = {name: value for name, value in environment.items() if value not in (None, {})}
    return "".join(f"{name:14}{value}\n" for name, value in known.items())
