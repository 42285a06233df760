"""`mindseq serve` on loopback: latency, throughput, and a long run with bad clients among the good.

    .venv/bin/python benchmarks/serving.py MODEL SOURCE

The clients share the machine with the server. Exits with 1 if a figure misses its bound.
"""

from __future__ import annotations

import asyncio
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from transformer import Translator
from transformer.utils.text_files import iter_lines

CLIENTS, ROUNDS, SOAK = 32, 5, 10_000
OVERSIZED = b" " * 1_100_000


def request(body: bytes, length: int | None = None) -> bytes:
    head = "POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body


def asking(*texts: str) -> bytes:
    return request(json.dumps({"texts": texts}).encode())


class Client:
    """As lean as can be, since its time is taken from the server's."""

    def __init__(self, port: int) -> None:
        self._port = port

    async def __aenter__(self) -> Client:
        self._reader, self.writer = await asyncio.open_connection("127.0.0.1", self._port)
        return self

    async def __aexit__(self, *_: object) -> None:
        self.writer.close()

    async def ask(self, message: bytes) -> tuple[int, str | None]:
        """The status, and the first translation."""
        self.writer.write(message)
        head = await self._reader.readuntil(b"\r\n\r\n")
        body = await self._reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        return int(head.split()[1]), json.loads(body).get("translations", [None])[0]


async def translate(port: int, lines: list[str], clients: int) -> tuple[list[str | None], float]:
    """A request for each line. Returns the translations and the seconds."""
    found: list[str | None] = [None] * len(lines)

    async def work(places: Iterator[int]) -> None:
        async with Client(port) as client:
            for at in places:
                _, found[at] = await client.ask(asking(lines[at]))

    started, places = time.perf_counter(), iter(range(len(lines)))
    await asyncio.gather(*(work(places) for _ in range(clients)))
    return found, time.perf_counter() - started


async def misbehave(port: int, count: int, line: str) -> bool:
    """Returns whether each that waited for its answer got the right one."""
    answered = [
        (request(b'{"texts": ['), 422),
        (request(OVERSIZED), 413),
        (asking(*[line] * 999), 422),
    ]
    dropped = [(asking(line), None), (request(b'{"te', 50), None)]
    is_right = True
    for message, status in (answered + dropped) * (count // 5):
        async with Client(port) as client:
            if status:
                is_right &= (await client.ask(message))[0] == status
            else:
                client.writer.write(message)
    return is_right


def agrees(found: list[str | None], expected: list[str]) -> bool:
    return None not in found and sum(map(str.__ne__, found, expected)) <= len(found) / 200


async def measure(port: int, server: psutil.Process, model: str, lines: list[str]) -> bool:
    translator, few = Translator.load(model), lines[::8]
    expected, extras, gains, holds = translator.translate(lines), [], [], True
    for _ in range(ROUNDS):
        started = time.perf_counter()
        for line in few:
            translator.translate([line])
        direct = (time.perf_counter() - started) / len(few)
        alone, lone_seconds = await translate(port, few, 1)
        together, seconds = await translate(port, lines, CLIENTS)
        extras.append(1000 * (lone_seconds / len(few) - direct))
        gains.append(len(lines) / seconds / (len(few) / lone_seconds))
        holds &= agrees(alone, expected[::8]) and agrees(together, expected)
        print(
            f"Translator {1000 * direct:.1f} ms a line; a lone request {extras[-1]:.1f} ms more; "
            f"{CLIENTS} clients {len(lines) / seconds:.0f} requests/s, {gains[-1]:.1f} times one; "
            f"{sum(map(str.__eq__, expected, together))} of {len(lines)} lines the same"
        )

    megabytes, good = [], lines[: len(lines) * 4 // 5]
    for _ in range(SOAK // len(lines)):
        (found, _), is_right = await asyncio.gather(
            translate(port, good, CLIENTS), misbehave(port, len(lines) - len(good), lines[0])
        )
        holds &= is_right and agrees(found, expected)
        megabytes.append(round(server.memory_info().rss / 1e6))
    print(f"{SOAK:,} requests, a fifth of them bad. All answers right: {holds}. MB: {megabytes}")
    is_flat = megabytes[-1] <= 1.05 * megabytes[1]
    return holds and is_flat and statistics.median(extras) <= 10 and statistics.median(gains) >= 4


def main(model: str, source: str) -> int:
    command = [sys.executable, "-m", "transformer", "serve", "--model", model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"Serving on .*:(\d+)", line) for line in server.stderr)
            port, lines = int(next(filter(None, found))[1]), list(iter_lines(Path(source)))[:1000]
            return 0 if asyncio.run(measure(port, psutil.Process(server.pid), model, lines)) else 1
        finally:
            server.terminate()
            print(server.stderr.read(), end="")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
