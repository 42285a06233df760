"""TCP connections on which the other ranks wait while rank 0 works alone.

A rank that waits in a collective fails after HCCL's timeout, and a rank that waits here does not.
The connections carry no data. If one is missing or broken, its rank only waits in the collective.
"""

from __future__ import annotations

import contextlib
import logging
import socket
import time
from collections.abc import Callable
from typing import Any

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 20.0
_KEEPALIVE_SECONDS = 60
_SIGNAL = b"."


class LeaderLink:
    """On rank 0, the connections to the other ranks. On another rank, the connection to rank 0."""

    def __init__(self, connections: list[socket.socket]) -> None:
        self._connections = connections

    def release_ranks(self) -> None:
        """End one call of `wait_for_leader` on each other rank."""
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.sendall(_SIGNAL)

    def wait_for_leader(self) -> None:
        """Wait, without a time limit, until rank 0 calls `release_ranks` or exits."""
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.recv(1)

    def close(self) -> None:
        for connection in self._connections:
            connection.close()


def link_ranks(
    rank: int, size: int, gather: Callable[[Any], list[Any]], scheduler_host: str
) -> LeaderLink:
    """Connect every rank to rank 0. All ranks must call this function together."""
    if rank != 0:
        return LeaderLink(_connect(gather(None)[0]))
    with _listen(scheduler_host, size) as listener:
        gather(listener.getsockname()[:2])
        return LeaderLink(_accept(listener, size - 1))


def _listen(scheduler_host: str, backlog: int) -> socket.socket:
    """Listen on a free port, on the address with which this machine reaches msrun's scheduler."""
    family, _, _, _, address = socket.getaddrinfo(scheduler_host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # This only chooses a route, and sends nothing.
        local_host = probe.getsockname()[0]
    return socket.create_server((local_host, 0), family=family, backlog=backlog)


def _accept(listener: socket.socket, count: int) -> list[socket.socket]:
    """Return up to `count` connections, each of which has been told that it was accepted."""
    connections: list[socket.socket] = []
    deadline = time.monotonic() + _CONNECT_SECONDS
    with contextlib.suppress(OSError):  # A rank that cannot connect logs the warning itself.
        while len(connections) < count:
            listener.settimeout(max(deadline - time.monotonic(), 0.01))
            connections.append(listener.accept()[0])
            connections[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connections[-1].sendall(_SIGNAL)
    return connections


def _connect(address: list[Any]) -> list[socket.socket]:
    """Return a list with the connection to rank 0, or an empty list if rank 0 is unreachable."""
    host, port = address
    try:
        with contextlib.ExitStack() as on_failure:
            connection = socket.create_connection((host, port), _CONNECT_SECONDS)
            on_failure.enter_context(connection)
            if not connection.recv(1):
                raise ConnectionError("rank 0 closed the connection")
            on_failure.pop_all()
    except OSError as error:
        logger.warning(
            "This rank cannot connect to rank 0 at %s:%d (%s). The job will fail if rank 0 "
            "prepares data, saves or evaluates for longer than HCCL_EXEC_TIMEOUT.",
            host,
            port,
            error,
        )
        return []
    connection.settimeout(None)
    # Without keepalive packets, a firewall may silently drop a connection that is idle for long.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
    return [connection]
