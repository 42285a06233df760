"""What a server takes."""

from typing import NamedTuple


class ServerLimits(NamedTuple):
    body_bytes: int = 1_000_000
    texts: int = 256  # in a request
    beam: int = 16
    queue: int = 256  # requests in hand
