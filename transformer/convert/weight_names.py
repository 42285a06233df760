"""Translates the name of a mindseq weight into the tensor names of another toolkit."""

from __future__ import annotations

import re
from collections.abc import Iterable


def rename_weight(weight_name: str, renames: Iterable[tuple[str, str]]) -> list[str]:
    """Apply each (regular expression, replacement) in order, and return the resulting names.

    A replacement may contain a list such as `{q,k,v}`. The result then has a name for each item,
    because mindseq stacks those tensors into a single weight.
    """
    name = weight_name
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    if "{" not in name:
        return [name]
    start, *items, end = re.split("[{,}]", name)
    return [start + item + end for item in items]
