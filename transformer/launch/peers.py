"""Heartbeats between the launchers of a job that runs on several machines.

A rank that waits in a collective cannot tell a slow machine from a dead one. So each launcher
regularly writes a file in the shared run folder, and reads the files of the other launchers.
"""

from __future__ import annotations

import contextlib
import json
import time
from pathlib import Path

from transformer.launch.logs import Outcome
from transformer.utils.errors import RunError, UserError
from transformer.utils.files import exists_on_shared_storage, write_json

_HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 45.0


class Peers:
    """The heartbeat files of all machines, as the launcher of machine `node_rank` sees them."""

    def __init__(self, folder: Path, nodes: int, node_rank: int) -> None:
        self._folder = folder
        self._node_rank = node_rank
        self._other_nodes = [node for node in range(nodes) if node != node_rank]
        # An existing file may be from an earlier job, so a heartbeat counts only once it changes.
        self._last_heartbeats = {node: self._read(node) for node in self._other_nodes}
        self._last_change_times: dict[int, float] = {}
        self._last_poll_time = self._last_write_time = time.monotonic()

    def write_heartbeat(self, outcome: Outcome | None) -> None:
        """Write this machine's heartbeat, with its `outcome` if its part of the job has ended."""
        self._last_write_time = time.monotonic()
        if self._other_nodes:
            with contextlib.suppress(RunError, UserError):
                write_json(self._path(self._node_rank), {"time": time.time(), "outcome": outcome})

    def poll(self) -> Outcome | None:
        """Return an outcome if another machine has failed or stopped its heartbeat, or else None.

        This method also writes this machine's heartbeat when one is due, so call it regularly.
        """
        now = time.monotonic()
        if now - self._last_poll_time > SILENCE_SECONDS / 3:
            # This launcher was stalled, perhaps by the shared storage. The other launchers may
            # have been stalled too, so their timeouts start again.
            self._last_change_times = dict.fromkeys(self._last_change_times, now)
        self._last_poll_time = now
        if now - self._last_write_time > _HEARTBEAT_SECONDS:
            self.write_heartbeat(None)
        for node in self._other_nodes:
            heartbeat = self._read(node)
            if heartbeat and heartbeat != self._last_heartbeats[node]:
                self._last_heartbeats[node], self._last_change_times[node] = heartbeat, now
            if node not in self._last_change_times:
                continue
            outcome = json.loads(self._last_heartbeats[node])["outcome"]
            if outcome and not Outcome(*outcome).is_orderly:
                return Outcome(*outcome)
            if not outcome and now - self._last_change_times[node] > SILENCE_SECONDS:
                return Outcome(
                    1,
                    f"error: machine {node} has not responded for {SILENCE_SECONDS:.0f} seconds. "
                    "Start the job again when that machine is working.",
                )
        return None

    def _path(self, node: int) -> Path:
        return self._folder / f"node{node}.json"

    def _read(self, node: int) -> bytes:
        """Return the content of a machine's heartbeat file, or no bytes if it cannot be read."""
        with contextlib.suppress(OSError):
            if exists_on_shared_storage(self._path(node)):
                return self._path(node).read_bytes()
        return b""
