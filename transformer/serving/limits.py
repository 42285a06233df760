"""The limits that the server applies to requests."""

from typing import NamedTuple


class ServerLimits(NamedTuple):
    """The largest values that the server accepts. A `--max-...` flag of `serve` sets each."""

    body_bytes: int = 1_000_000
    texts: int = 256  # This counts the texts in a single request.
    beam: int = 16
    queue: int = 256  # This counts the requests that are arriving, waiting or being translated.
