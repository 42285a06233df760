"""Optional packages, imported when a feature needs them."""

from __future__ import annotations

import importlib
from typing import Any

from transformer.errors import UserError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """`purpose` is the subject of the message, such as "reading a.parquet"."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs {module} ({error}). In the mindseq "
            f'checkout, with its environment active, run: pip install ".[{extra}]"'
        ) from error
