"""Turn an out-of-memory failure into a clear message. This module does not import MindSpore."""

from __future__ import annotations

import contextlib
import errno
import re
from collections.abc import Callable, Iterator

from transformer.utils.errors import RunError

# MindSpore raises a plain RuntimeError on every device, so only its text tells the cause.
_OUT_OF_MEMORY = re.compile(
    r"out of (host |device )?memory|memory (is )?not enough|memory isn't enough|bad_alloc"
    r"|(alloc|malloc|allocate)( \w+){0,2} failed|cannot allocate memory"
    # Our C++ operators return ENOMEM when an allocation fails.
    rf"|AOT kernel.* is {errno.ENOMEM}\b",
    re.IGNORECASE,
)


@contextlib.contextmanager
def explain_out_of_memory(advice: str | Callable[[], str]) -> Iterator[None]:
    """Raise a RunError with `advice` if the block runs out of memory, on the host or a device."""
    try:
        yield
    except RunError:
        raise
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))):
            raise
        text = advice() if callable(advice) else advice
        raise RunError(f"there is not enough memory. {text}") from error
