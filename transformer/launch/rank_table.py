"""Read and check an HCCL rank table of version 1.0, or of version 1.2 for super pods.

HCCL itself reports a bad table only late in the start-up, and with an unclear message.
"""

from __future__ import annotations

import ipaddress
import json
from pathlib import Path
from typing import Any, NamedTuple

from transformer.utils.errors import UserError
from transformer.utils.text_files import read_text


class Server(NamedTuple):
    """One machine in a rank table."""

    address: str  # This is `host_ip`, or else `server_id`, which may be a name of any kind.
    devices: list[int]  # The device ids, ordered by rank.


def read_rank_table(path: Path) -> list[Server]:
    """Return the table's servers, ordered by rank. Raise a UserError if the table is invalid."""
    text = read_text(path)
    try:
        if path.read_bytes().lstrip()[:1] != b"{" and text.lstrip()[:1] == "{":
            raise ValueError(
                "HCCL cannot read its encoding, so save it as UTF-8 without a byte order mark"
            )
        return _parse_servers(json.loads(text))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    except ValueError as error:
        raise UserError(f"the rank table {path} cannot be used: {error}.") from None


def _parse_servers(table: Any) -> list[Server]:
    """Return the servers of a parsed rank table. Raise a ValueError if the table is invalid."""
    if _string_field(table, "status") != "completed":
        raise ValueError('its status should be "completed"')
    version = _string_field(table, "version")
    entries = _list_field(table, "server_list")
    if "server_count" in table and _integer_field(table, "server_count") != len(entries):
        raise ValueError(
            f"server_count is {table['server_count']}, but server_list has {len(entries)} servers"
        )
    _check_unique("server_id", [_string_field(entry, "server_id") for entry in entries])
    cards = [card for entry in entries for card in _list_field(entry, "device")]
    ranks = [_integer_field(card, "rank_id") for card in cards]
    if sorted(ranks) != list(range(len(cards))):
        raise ValueError(
            f"the rank_id values should include each of 0 to {len(cards) - 1} exactly once, "
            f"but they are {ranks}"
        )
    # Devices need IP addresses only to reach another machine, or in version 1.2 another super pod.
    has_super_pods = version == "1.2" and "super_pod_list" in table
    if (_count_super_pods(table, entries) if has_super_pods else len(entries)) > 1:
        addresses = [str(ipaddress.ip_address(_string_field(card, "device_ip"))) for card in cards]
        _check_unique("device_ip", addresses)

    servers: list[Server] = []
    per_server = len(entries[0]["device"])
    for entry in sorted(entries, key=lambda server: int(server["device"][0]["rank_id"])):
        ranks_and_devices = sorted(
            (int(card["rank_id"]), _integer_field(card, "device_id")) for card in entry["device"]
        )
        first = len(servers) * per_server
        if [rank for rank, _ in ranks_and_devices] != list(range(first, first + per_server)):
            raise ValueError(
                "msrun needs the same number of devices on each server, with consecutive ranks, "
                f"so {entry['server_id']} should have ranks {first} to {first + per_server - 1}"
            )
        devices = [device for _, device in ranks_and_devices]
        if devices != sorted(set(devices)):
            raise ValueError(
                f"on the server {entry['server_id']}, a higher rank_id should have a higher "
                "device_id"
            )
        address = _string_field(entry, "host_ip" if entry.get("host_ip") else "server_id")
        servers.append(Server(address, devices))
    return servers


def _count_super_pods(table: dict[str, Any], entries: list[Any]) -> int:
    """Check the `super_pod_list` of a table with the servers `entries`, and return its length."""
    pods = _list_field(table, "super_pod_list")
    _check_unique("super_pod_id", [_string_field(pod, "super_pod_id") for pod in pods])
    cards_of = {entry["server_id"]: entry["device"] for entry in entries}
    pod_servers = [
        [_string_field(server, "server_id") for server in _list_field(pod, "server_list")]
        for pod in pods
    ]
    listed = sorted(name for names in pod_servers for name in names)
    if listed != sorted(cards_of):
        raise ValueError(
            f"super_pod_list should name each of the servers {sorted(cards_of)} exactly once, "
            f"but it names {listed}"
        )
    for names in pod_servers:
        cards = [card for name in names for card in cards_of[name]]
        super_ids = [str(_integer_field(card, "super_device_id")) for card in cards]
        _check_unique("super_device_id", super_ids)
    return len(pods)


def _string_field(json_object: Any, key: str) -> str:
    """Return the value of a field that must be a string."""
    value = json_object.get(key) if isinstance(json_object, dict) else None
    if not isinstance(value, str):
        raise ValueError(f"{key} is missing" if value is None else f"{key} should be in quotes")
    return value


def _integer_field(json_object: Any, key: str) -> int:
    """Return the value of a field that must be a whole number written as a string."""
    if not _string_field(json_object, key).isdecimal():
        raise ValueError(f"{key} should be a whole number in quotes, not {json_object[key]!r}")
    return int(json_object[key])


def _list_field(json_object: dict[str, Any], key: str) -> list[Any]:
    """Return the value of a field that must be a list with at least one item."""
    if not isinstance(json_object.get(key), list) or not json_object[key]:
        raise ValueError(f"{key} should be a list that is not empty")
    return list(json_object[key])


def _check_unique(key: str, values: list[str]) -> None:
    if repeated := [value for value in values if values.count(value) > 1]:
        raise ValueError(f"the {key} {repeated[0]} is given twice")
