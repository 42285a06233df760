"""The launchers of several machines watch each other through the shared run folder.

A rank that waits in a collective cannot tell a slow machine from a dead one; its launcher can.
"""

from __future__ import annotations

import contextlib
import json
import time
from pathlib import Path

from transformer.launch.logs import Outcome
from transformer.utils.errors import RunError, UserError
from transformer.utils.files import exists_on_shared_storage, write_json

_BEAT_SECONDS = 2.0
SILENCE_SECONDS = 45.0


class Peers:
    def __init__(self, folder: Path, nodes: int, node_rank: int) -> None:
        self._folder, self._node_rank = folder, node_rank
        self._others = [node for node in range(nodes) if node != node_rank]
        # What is there already is from an earlier job, or will soon change.
        self._last_words = {node: self._read(node) for node in self._others}
        self._heard_at: dict[int, float] = {}
        self._checked_at = self._said_at = time.monotonic()

    def say(self, outcome: Outcome | None) -> None:
        """That this machine is alive, or with `outcome`, how its part of the job has ended."""
        self._said_at = time.monotonic()
        if self._others:
            with contextlib.suppress(RunError, UserError):
                write_json(self._path(self._node_rank), {"time": time.time(), "outcome": outcome})

    def failure(self) -> Outcome | None:
        """Why the job cannot go on, if another machine has failed or has fallen silent."""
        now = time.monotonic()
        if now - self._checked_at > SILENCE_SECONDS / 3:  # we were held up, so they may have been
            self._heard_at = dict.fromkeys(self._heard_at, now)
        self._checked_at = now
        if now - self._said_at > _BEAT_SECONDS:
            self.say(None)
        for node in self._others:
            words = self._read(node)
            if words and words != self._last_words[node]:
                self._last_words[node], self._heard_at[node] = words, now
            if node not in self._heard_at:
                continue
            outcome = json.loads(self._last_words[node])["outcome"]
            if outcome and not Outcome(*outcome).is_orderly:
                return Outcome(*outcome)
            if not outcome and now - self._heard_at[node] > SILENCE_SECONDS:
                silence = f"machine {node} has been silent for {SILENCE_SECONDS:.0f} seconds"
                return Outcome(1, f"error: {silence}. Once it is back, start the job again.")
        return None

    def _path(self, node: int) -> Path:
        return self._folder / f"node{node}.json"

    def _read(self, node: int) -> bytes:
        with contextlib.suppress(OSError):
            if exists_on_shared_storage(self._path(node)):
                return self._path(node).read_bytes()
        return b""
