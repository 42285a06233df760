"""The decorator that compiles a function or a cell's `construct` into a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import mindspore as ms


def jit(function: Callable[..., Any]) -> Any:
    """Compile `function` at its first call, with the back end that launches operator by operator.

    Without `backend`, MindSpore would compile for a 910A with the deprecated back end GE. In
    PyNative mode, `ms.jit` ignores the context's `jit_level`, so this decorator passes it on.
    """
    compiled = {
        level: ms.jit(function, backend="ms_backend", jit_level=level) for level in ("O0", "O1")
    }

    @functools.wraps(compiled["O0"])
    def call(*arguments: Any, **keywords: Any) -> Any:
        level = ms.context.get_jit_config().get("jit_level")
        return compiled.get(level, compiled["O0"])(*arguments, **keywords)

    return call
