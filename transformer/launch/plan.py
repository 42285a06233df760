"""From the launcher's flags to the ranks that this machine starts, checked before any does."""

from __future__ import annotations

import logging
import os
import re
import socket
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from transformer.config.schema import parse_device
from transformer.launch.rank_table import read_rank_table
from transformer.runtime import chips
from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)

VISIBLE_NPUS = "ASCEND_RT_VISIBLE_DEVICES"
_CPU_RANKS = 2
_MOST_RANKS = 64  # on one machine
_USUAL_PORT = 8118
_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class LaunchRequest:
    """The launcher's flags; None is one that was left out."""

    device: str = "auto"
    ranks: int | None = None  # on this machine
    devices: str | None = None
    rank_table: str | None = None
    nodes: int | None = None
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None


@dataclass(frozen=True)
class Plan:
    device: str
    local_ranks: range  # the global ranks that run on this machine
    nodes: int
    master_addr: str
    master_port: int
    npus: list[int] | None  # None leaves the visible ones as they are
    rank_table: Path | None

    @property
    def node_rank(self) -> int:
        return self.local_ranks.start // len(self.local_ranks)

    @property
    def total_ranks(self) -> int:
        return self.nodes * len(self.local_ranks)


def make_plan(request: LaunchRequest) -> Plan:
    npus = None if request.devices is None else _parse_devices(request.devices)
    if request.rank_table:
        request, npus = _with_rank_table(request, npus)
    nodes, node_rank = _place_in_cluster(request)
    if request.ranks is not None and not 1 <= request.ranks <= _MOST_RANKS:
        raise UserError(f"--ranks should be 1 to {_MOST_RANKS}, not {request.ranks}.")
    if npus and request.ranks not in (None, len(npus)):
        raise UserError(f"--ranks is {request.ranks}, but {len(npus)} devices are listed.")
    device, ranks = _device_and_ranks(request, npus)
    address = request.master_addr or _LOOPBACK
    return Plan(
        device,
        range(node_rank * ranks, (node_rank + 1) * ranks),
        nodes,
        address,
        _master_port(address, request.master_port or (_USUAL_PORT if nodes > 1 else 0), node_rank),
        npus,
        Path(request.rank_table).resolve() if request.rank_table else None,
    )


def count_cards(kind: str, npus: list[int] | None = None) -> int:
    """Asked in a process of its own, so that the launcher never holds a card."""
    if kind == "ascend" and not chips.host_may_have_npu():
        return 0
    ask = f"from transformer.runtime.device import device_count; print(device_count({kind!r}))"
    visible = {VISIBLE_NPUS: ",".join(map(str, npus))} if npus else {}
    done = subprocess.run(
        [sys.executable, "-c", ask],
        env={**child_environment(), **visible},
        capture_output=True,
        text=True,
    )
    counts = re.findall(r"^[0-9]+$", done.stdout, re.MULTILINE)  # CANN may print too
    if not counts:
        raise UserError(f"MindSpore failed to count the devices:\n{done.stderr[-2000:]}")
    return int(counts[-1])


def child_environment() -> dict[str, str]:
    """One in which Python finds this very package, and nothing from the working folder."""
    environment = {**os.environ, "PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"}
    root = Path(__file__).resolve().parents[2]
    if root.name not in ("site-packages", "dist-packages"):
        environment["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(root), os.getenv("PYTHONPATH")])
        )
    return environment


def _parse_devices(text: str) -> list[int]:
    devices: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,3})(?:-([0-9]{1,3}))?\s*", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise UserError(f"--devices should be a list such as 0,1,2,3 or 4-7, not {text!r}.")
        devices += range(int(match[1]), int(match[2] or match[1]) + 1)
    if len(set(devices)) < len(devices):
        raise UserError(f"--devices {text} names a device twice.")
    return sorted(devices)  # CANN takes them only in rising order


def _with_rank_table(
    request: LaunchRequest, npus: list[int] | None
) -> tuple[LaunchRequest, list[int]]:
    servers = read_rank_table(Path(request.rank_table or ""))
    if request.nodes not in (None, len(servers)):
        raise UserError(
            f"--nodes is {request.nodes}, but the rank table has {len(servers)} servers."
        )
    request = replace(request, nodes=len(servers))
    if len(servers) > 1:
        request = replace(request, master_addr=request.master_addr or servers[0].address)
    own = servers[_place_in_cluster(request)[1]].devices
    visible = os.environ.get(VISIBLE_NPUS)
    for name, listed in (("--devices", npus), (VISIBLE_NPUS, visible and _parse_devices(visible))):
        if listed and listed != own:
            raise UserError(f"{name} is {listed}, but the rank table gives this machine {own}.")
    return request, own


def _place_in_cluster(request: LaunchRequest) -> tuple[int, int]:
    nodes = 1 if request.nodes is None else request.nodes
    if nodes < 1:
        raise UserError(f"--nodes should be at least 1, not {nodes}.")
    if nodes > 1 and (request.node_rank is None or not request.master_addr):
        raise UserError(
            f"with {nodes} machines, give each its --node-rank (0 to {nodes - 1}) and "
            "--master-addr, the address of machine 0."
        )
    if not 0 <= (request.node_rank or 0) < nodes:
        raise UserError(f"--node-rank should be 0 to {nodes - 1}, as --nodes is {nodes}.")
    return nodes, request.node_rank or 0


def _device_and_ranks(request: LaunchRequest, npus: list[int] | None) -> tuple[str, int]:
    chips.check_device_request(request.device)
    kind, card = parse_device(request.device)
    if card is not None:
        raise UserError(f"{request.device} is one card. Choose the launcher's with --devices.")
    if npus and kind not in ("auto", "ascend"):
        raise UserError(f"--devices and --rank-table name NPUs, but the device is {kind}.")
    if kind == "cpu":
        return kind, request.ranks or _CPU_RANKS
    cards = count_cards("gpu") if kind == "gpu" else count_cards("ascend", npus)
    if kind == "auto" and not cards and not npus:
        ranks = request.ranks or _CPU_RANKS
        hint = " Source CANN's set_env.sh to use this machine's." * chips.host_has_npu_driver()
        logger.warning("No NPU is visible, so this runs %d rank(s) on the CPU.%s", ranks, hint)
        return "cpu", ranks
    if not cards and kind != "gpu":
        raise chips.no_npu_error()
    ranks = len(npus) if npus else request.ranks or cards
    if not 0 < ranks <= cards:
        raise UserError(f"{ranks or 'some'} ranks are asked for, but {cards} devices are visible.")
    return "gpu" if kind == "gpu" else "ascend", ranks


def _master_port(address: str, port: int, node_rank: int) -> int:
    """Port 0 is any free one. Machine 0 makes sure that it can listen there."""
    if not 0 <= port < 2**16:
        raise UserError(f"--master-port should be 1 to 65535, not {port}.")
    try:
        family, _, _, _, where = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise UserError(f"--master-addr {address} is not a known host ({error}).") from None
    if node_rank:
        return port
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(where)
        except OSError as error:
            raise UserError(
                f"this machine cannot listen on {address}:{port} ({error.strerror}). --master-addr "
                "must be an address of machine 0, and --master-port a free port."
            ) from None
        return int(probe.getsockname()[1])
