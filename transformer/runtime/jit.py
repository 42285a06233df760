"""The decorator that compiles a function or a cell's `construct` into a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mindspore as ms


def jit(function: Callable[..., Any]) -> Any:
    """Compile `function` at its first call, with the back end that launches operator by operator.

    Without `backend`, MindSpore would compile for a 910A with the deprecated back end GE.
    """
    return ms.jit(function, backend="ms_backend")
