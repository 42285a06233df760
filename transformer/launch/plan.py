"""Check the launcher's flags, and determine from them which ranks this machine starts."""

from __future__ import annotations

import logging
import os
import re
import socket
from dataclasses import dataclass, replace
from pathlib import Path

from transformer.config.schema import parse_device
from transformer.distributed.child_processes import VISIBLE_NPUS, count_devices
from transformer.launch.cores import cores_of_ranks
from transformer.launch.rank_table import read_rank_table
from transformer.runtime import chips
from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)

_DEFAULT_CPU_RANKS = 2
_MAX_RANKS_PER_NODE = 64
_DEFAULT_PORT = 8118
_ANY_FREE_PORT = 0
_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class LaunchRequest:
    """The launcher's flags. A field is None if its flag was not given."""

    device: str = "auto"
    ranks: int | None = None  # The number of ranks on this machine.
    devices: str | None = None
    rank_table: str | None = None
    nodes: int | None = None
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    bind_cores: str | None = None


@dataclass(frozen=True)
class Plan:
    """The checked settings with which `msrun` starts the ranks on this machine."""

    device: str
    local_ranks: range  # The global ranks that run on this machine.
    nodes: int
    master_addr: str
    master_port: int
    npus: list[int] | None  # The NPUs to use. With None, all visible NPUs stay visible.
    rank_table: Path | None
    cores: list[list[int]] | None = None  # The cores of each local rank, if the ranks are bound.

    @property
    def node_rank(self) -> int:
        return self.local_ranks.start // len(self.local_ranks)

    @property
    def total_ranks(self) -> int:
        return self.nodes * len(self.local_ranks)


def make_plan(request: LaunchRequest) -> Plan:
    """Check the flags and fill in their defaults. Raise a UserError if they cannot work."""
    npus = None if request.devices is None else _parse_devices(request.devices)
    if request.rank_table:
        request, npus = _with_rank_table(request, npus)
    nodes, node_rank = _nodes_and_node_rank(request)
    if request.ranks is not None and not 1 <= request.ranks <= _MAX_RANKS_PER_NODE:
        raise UserError(f"--ranks should be 1 to {_MAX_RANKS_PER_NODE}, not {request.ranks}.")
    if npus and request.ranks not in (None, len(npus)):
        raise UserError(
            f"--ranks is {request.ranks}, but {len(npus)} devices are listed. Leave out --ranks, "
            "or list one device for each rank."
        )
    device, ranks = _device_and_ranks(request, npus)
    address = request.master_addr or _LOOPBACK
    default_port = _DEFAULT_PORT if nodes > 1 else _ANY_FREE_PORT
    return Plan(
        device=device,
        local_ranks=range(node_rank * ranks, (node_rank + 1) * ranks),
        nodes=nodes,
        master_addr=address,
        master_port=_master_port(address, request.master_port or default_port, node_rank),
        npus=npus,
        rank_table=Path(request.rank_table).resolve() if request.rank_table else None,
        cores=None if request.bind_cores is None else cores_of_ranks(request.bind_cores, ranks),
    )


def _parse_devices(text: str) -> list[int]:
    """Parse a device list such as `0,1,4-7` into sorted device ids."""
    devices: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,3})(?:-([0-9]{1,3}))?\s*", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise UserError(f"--devices should be a list such as 0,1,2,3 or 4-7, not {text!r}.")
        first, last = int(match[1]), int(match[2] or match[1])
        devices += range(first, last + 1)
    if len(set(devices)) < len(devices):
        raise UserError(f"--devices {text} names a device twice.")
    return sorted(devices)  # CANN accepts device ids only in ascending order.


def _with_rank_table(
    request: LaunchRequest, npus: list[int] | None
) -> tuple[LaunchRequest, list[int]]:
    """Return the request completed from its rank table, and the NPUs of this machine."""
    servers = read_rank_table(Path(request.rank_table or ""))
    if request.nodes not in (None, len(servers)):
        raise UserError(
            f"--nodes is {request.nodes}, but the rank table has {len(servers)} servers."
        )
    request = replace(request, nodes=len(servers))
    if len(servers) > 1:
        request = replace(request, master_addr=request.master_addr or servers[0].address)
    _, node_rank = _nodes_and_node_rank(request)
    table_npus = servers[node_rank].devices
    visible = os.environ.get(VISIBLE_NPUS)
    for name, listed in (("--devices", npus), (VISIBLE_NPUS, visible and _parse_devices(visible))):
        if listed and listed != table_npus:
            raise UserError(
                f"{name} is {listed}, but the rank table assigns the devices {table_npus} to "
                "this machine."
            )
    return request, table_npus


def _nodes_and_node_rank(request: LaunchRequest) -> tuple[int, int]:
    """Return the number of machines and this machine's index, after checking both."""
    nodes = 1 if request.nodes is None else request.nodes
    if nodes < 1:
        raise UserError(f"--nodes should be at least 1, not {nodes}.")
    if nodes > 1 and (request.node_rank is None or not request.master_addr):
        raise UserError(
            f"a job on {nodes} machines needs two flags on each machine: --node-rank "
            f"(0 to {nodes - 1}) and --master-addr (the address of machine 0)."
        )
    if not 0 <= (request.node_rank or 0) < nodes:
        raise UserError(f"--node-rank should be 0 to {nodes - 1}, because --nodes is {nodes}.")
    return nodes, request.node_rank or 0


def _device_and_ranks(request: LaunchRequest, npus: list[int] | None) -> tuple[str, int]:
    """Return the kind of device and the number of ranks on this machine."""
    chips.check_device_request(request.device)
    kind, card = parse_device(request.device)
    if card is not None:
        raise UserError(
            f"the device {request.device} is a single card, which the launcher does not accept. "
            f"Set the device to {kind}, and choose NPUs with --devices."
        )
    if npus and kind not in ("auto", "ascend"):
        raise UserError(f"--devices and --rank-table name NPUs, but the device is {kind}.")
    if kind == "cpu":
        return kind, request.ranks or _DEFAULT_CPU_RANKS
    cards = count_devices("gpu") if kind == "gpu" else count_devices("ascend", npus)
    if kind == "auto" and not cards and not npus:
        ranks = request.ranks or _DEFAULT_CPU_RANKS
        hint = ""
        if chips.host_has_npu_driver():
            hint = " To use this machine's NPUs, source CANN's set_env.sh."
        logger.warning("No NPU is visible, so the job runs %d rank(s) on the CPU.%s", ranks, hint)
        return "cpu", ranks
    if not cards and kind != "gpu":
        raise chips.no_npu_error()
    ranks = len(npus) if npus else request.ranks or cards
    if not 0 < ranks <= cards:
        raise UserError(
            f"the job needs a device for each of its {ranks or 1} rank(s), but {cards} devices "
            "are visible."
        )
    return ("gpu" if kind == "gpu" else "ascend"), ranks


def _master_port(address: str, port: int, node_rank: int) -> int:
    """Return the port on which machine 0 will listen. If `port` is 0, choose a free port.

    On machine 0, also check that this machine can listen on that address and port.
    """
    if not 0 <= port < 2**16:
        raise UserError(f"--master-port should be 1 to 65535, not {port}.")
    try:
        family, _, _, _, socket_address = socket.getaddrinfo(
            address, port, type=socket.SOCK_STREAM
        )[0]
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"{address} is not a known host ({error}). Pass the address of machine 0 as "
            "--master-addr."
        ) from None
    if node_rank != 0:
        return port
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(socket_address)
        except OSError as error:
            raise UserError(
                f"this machine cannot listen on {address}:{port} ({error.strerror}). --master-addr "
                "must be an address of machine 0, and --master-port must be a free port."
            ) from None
        return int(probe.getsockname()[1])
