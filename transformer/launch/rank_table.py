"""Reading an HCCL rank table. HCCL itself reports a bad one late, and obscurely."""

from __future__ import annotations

import ipaddress
import json
from pathlib import Path
from typing import Any, NamedTuple

from transformer.utils.errors import UserError
from transformer.utils.text_files import read_text


class Server(NamedTuple):
    address: str
    devices: list[int]  # in the order of their ranks


def read_rank_table(path: Path) -> list[Server]:
    """The machines, in the order of their ranks."""
    text = read_text(path)
    try:
        if path.read_bytes().lstrip()[:1] != b"{" and text.lstrip()[:1] == "{":
            raise ValueError("HCCL reads it too, so save it as plain UTF-8 with no byte order mark")
        return _servers(json.loads(text))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    except ValueError as error:
        raise UserError(f"the rank table {path} cannot be used: {error}.") from None


def _servers(table: Any) -> list[Server]:
    if _text(table, "status") != "completed":
        raise ValueError('its status should be "completed"')
    _text(table, "version")
    entries = _list(table, "server_list")
    if "server_count" in table and _number(table, "server_count") != len(entries):
        raise ValueError(f"server_count is {table['server_count']}, but it lists {len(entries)}")
    _refuse_repeats("server_id", [_text(entry, "server_id") for entry in entries])
    cards = [card for entry in entries for card in _list(entry, "device")]
    ranks = [_number(card, "rank_id") for card in cards]
    if sorted(ranks) != list(range(len(cards))):
        raise ValueError(f"rank_id should be each of 0 to {len(cards) - 1} once, not {ranks}")
    if len(entries) > 1:  # within a machine the cards need no addresses
        addresses = [str(ipaddress.ip_address(_text(card, "device_ip"))) for card in cards]
        _refuse_repeats("device_ip", addresses)

    servers: list[Server] = []
    per_server = len(entries[0]["device"])
    for entry in sorted(entries, key=lambda one: int(one["device"][0]["rank_id"])):
        own = sorted((int(one["rank_id"]), _number(one, "device_id")) for one in entry["device"])
        first = len(servers) * per_server
        if [rank for rank, _ in own] != list(range(first, first + per_server)):
            raise ValueError(
                f"msrun needs as many devices on each server, with consecutive ranks, so "
                f"{entry['server_id']} should have ranks {first} to {first + per_server - 1}"
            )
        devices = [device for _, device in own]
        if devices != sorted(set(devices)):
            raise ValueError(f"on {entry['server_id']}, device_id should rise with rank_id")
        servers.append(Server(entry.get("host_ip", entry["server_id"]), devices))
    return servers


def _text(holder: Any, key: str) -> str:
    value = holder.get(key) if isinstance(holder, dict) else None
    if not isinstance(value, str):
        raise ValueError(f"{key} is missing" if value is None else f"{key} should be in quotes")
    return value


def _number(holder: Any, key: str) -> int:
    if not _text(holder, key).isdecimal():
        raise ValueError(f"{key} should be a whole number in quotes, not {holder[key]!r}")
    return int(holder[key])


def _list(holder: dict[str, Any], key: str) -> list[Any]:
    if not isinstance(holder.get(key), list) or not holder[key]:
        raise ValueError(f"{key} should be a list that is not empty")
    return list(holder[key])


def _refuse_repeats(key: str, values: list[str]) -> None:
    if repeated := [value for value in values if values.count(value) > 1]:
        raise ValueError(f"the {key} {repeated[0]} is given twice")
