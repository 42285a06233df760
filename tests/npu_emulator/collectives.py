"""Exchange the data of HCCL's collectives between the workers of several ranks.

The workers of a group connect to that of its rank 0, on a Unix socket that has no file. So a job
leaves nothing behind, and the other ranks notice at once when a rank ends.
"""

import functools
import io
import json
import os
import socket
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

import numpy as np

_REDUCTIONS = (np.add, np.multiply, np.maximum, np.minimum)  # The index is an HcclReduceOp.
_ALWAYS_REDUCIBLE = ("int8", "int32", "float16", "float32")
# These are the types on CANN's page for HcclReduceScatter. An all-reduce is held to them too.
_REDUCIBLE_DTYPES = {
    "910a": (*_ALWAYS_REDUCIBLE, "int64"),
    "a2": (*_ALWAYS_REDUCIBLE, "int16", "int64", "bfloat16"),
    "a3": (*_ALWAYS_REDUCIBLE, "int16", "int64", "bfloat16"),
    "310p": (*_ALWAYS_REDUCIBLE, "int16"),
}
_CHIPS_WITH_BFLOAT16 = ("a2", "a3")
_TIMEOUT_SECONDS = 600


class Call(NamedTuple):
    """The arguments of a collective on which all ranks must agree."""

    name: str
    dtype: str
    count: int  # The number of elements in each rank's input.
    option: int  # The kind of a reduction, or the root of a broadcast.


def check(chip, call, ranks):
    """Raise ValueError if the call is not valid on `chip`."""
    if call.dtype == "bfloat16" and chip not in _CHIPS_WITH_BFLOAT16:
        raise ValueError(f"The {chip} has no bfloat16.")
    if call.name in ("AllReduce", "ReduceScatter"):
        if call.dtype not in _REDUCIBLE_DTYPES[chip]:
            raise ValueError(f"HCCL cannot reduce {call.dtype} on the {chip}.")
        if not 0 <= call.option < len(_REDUCTIONS):
            raise ValueError(f"The HcclReduceOp {call.option} is unknown.")
    elif not 0 <= call.option < ranks:
        raise ValueError(f"The root is rank {call.option}, but the group has {ranks} ranks.")


def result(call, parts, rank):
    """Return the output on `rank`, given the input of every rank."""
    if call.name == "Barrier":
        return None
    if call.name == "Broadcast":
        return parts[call.option]
    if call.name == "AllGather":
        return np.concatenate(parts)
    reduced = functools.reduce(_REDUCTIONS[call.option], parts)
    return np.split(reduced, len(parts))[rank] if call.name == "ReduceScatter" else reduced


def count_ranks(path):
    """Return the number of ranks in a rank table."""
    table = json.loads(Path(path).read_text(encoding="utf-8"))
    return sum(len(server["device"]) for server in table["server_list"])


class Group:
    """One rank's connections to a group. The constructor returns when all ranks have joined."""

    def __init__(self, name, rank, size, host_socket):
        self.rank = rank
        self.size = size
        self._host_socket = host_socket
        address = f"\0npu-emulator-{os.getuid()}-{name}"
        self._peers = self._accept_ranks(address) if rank == 0 else [self._connect(address)]
        rank_in_job = np.array(int(os.environ.get("RANK_ID", rank)))
        self.members = [int(part) for part in self.exchange(Call("Join", "", size, 0), rank_in_job)]

    def exchange(self, call, values):
        """Return the values of all ranks. Raise ValueError if they made different calls."""
        packet = io.BytesIO()
        packet.write(json.dumps(call).encode() + b"\n")
        np.save(packet, values)
        try:
            packets = [io.BytesIO(data) for data in self._all_gather(packet.getvalue())]
        except (EOFError, ConnectionError):
            self._close()
            raise ValueError("Another rank ended before it came to this collective.") from None
        calls = [Call(*json.loads(packet.readline())) for packet in packets]
        if len(set(calls)) > 1:
            raise ValueError(f"The ranks are in different collectives: {calls}.")
        return [np.load(packet) for packet in packets]

    def _all_gather(self, packet):
        if any(peer.closed for peer in self._peers):
            raise EOFError
        if self.rank != 0:
            self._peers[0].send_bytes(packet)
            return [self._receive(self._peers[0]) for _ in range(self.size)]
        packets = [packet, *map(self._receive, self._peers)]
        for peer in self._peers:
            for data in packets:
                peer.send_bytes(data)
        return packets

    def _close(self):
        for peer in self._peers:
            peer.close()

    def _accept_ranks(self, address):
        peers = {}
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(self.size)
            for _ in range(self.size - 1):
                self._wait_for(listener)
                peer = Connection(listener.accept()[0].detach())
                peers[int(self._receive(peer))] = peer
        return [peers[rank] for rank in range(1, self.size)]

    def _connect(self, address):
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        with socket.socket(socket.AF_UNIX) as client:
            while client.connect_ex(address):
                if wait([self._host_socket], 0.02) or time.monotonic() > deadline:
                    raise TimeoutError("Rank 0 did not join the group.")
            leader = Connection(client.detach())
        leader.send_bytes(b"%d" % self.rank)
        return leader

    def _receive(self, peer):
        self._wait_for(peer)
        return peer.recv_bytes()

    def _wait_for(self, source):
        # The host sends nothing while it waits for a reply. So its socket is ready only when the
        # host has ended, and this worker must then end too.
        if source not in wait([source, self._host_socket], _TIMEOUT_SECONDS):
            raise TimeoutError("Another rank did not come to this collective.")


class ImitatedGroup:
    """A group whose other ranks only joined it. Each is taken to send what this rank sends."""

    def __init__(self, group):
        self.members = group.members

    def exchange(self, call, values):
        return [values] * len(self.members)
