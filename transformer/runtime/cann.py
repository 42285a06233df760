"""Finds the host's CANN toolkit, and says which Python packages that toolkit needs.

The set-up script imports this module before any package is installed, so the module uses only the
standard library.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

# CANN 8.5 and later install into the second folder.
_DEFAULT_HOMES = ("/usr/local/Ascend/ascend-toolkit/latest", "/usr/local/Ascend/cann")
_VERSION_FILES = (
    "compiler/version.info",
    "opp/version.info",
    "*-linux/ascend_toolkit_install.info",
)


def installed_version() -> str | None:
    """Return the version of the host's CANN toolkit, or None if no toolkit is found."""
    sourced_home = os.environ.get("ASCEND_HOME_PATH")  # CANN's set_env.sh sets this variable.
    for home in [sourced_home] if sourced_home else _DEFAULT_HOMES:
        for pattern in _VERSION_FILES:
            for path in sorted(Path(home).glob(pattern)):
                if version := read_version(path):
                    return version
    return None


def read_version(path: Path) -> str | None:
    """Return the version in one of Ascend's `.info` files, or None if there is none."""
    try:
        text = path.read_text(errors="replace")
    except OSError:
        return None
    match = re.search(r"^[Vv]ersion=([0-9]\S*)", text, re.MULTILINE)
    return match[1] if match else None


def needs_numpy_1(version: str) -> bool:
    """Return True if the Python code of this CANN version does not work with NumPy 2."""
    return int(re.split("[^0-9]", version)[0]) < 9


def numpy_conflict(numpy_version: str) -> str | None:
    """Return a sentence that says why the host's CANN cannot use this NumPy, or None if it can."""
    version = installed_version()
    if version and needs_numpy_1(version) and not numpy_version.startswith("1."):
        return f"CANN {version} needs a NumPy below 2, but NumPy {numpy_version} is installed"
    return None
