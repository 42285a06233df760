"""From the name of one of our weights to its names in another toolkit."""

from __future__ import annotations

import re
from collections.abc import Iterable


def stacked_names(ours: str, renames: Iterable[tuple[str, str]]) -> list[str]:
    """Apply each (pattern, replacement) in turn. `{q,k,v}` then stands for stacked weights."""
    name = ours
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    start, *stacked, end = re.split("[{,}]", name) if "{" in name else (name, "", "")
    return [start + one + end for one in stacked]
