"""Measure the latency and throughput of `mindseq serve`, and its memory under bad requests.

    .venv/bin/python benchmarks/serving.py MODEL SOURCE

The clients run on the same machine as the server, and connect over loopback. The exit status is 1
if a figure misses its bound.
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

CLIENTS = 32
ROUNDS = 5
SOAK_REQUESTS = 10_000  # The long test of memory sends this many requests.
OVERSIZED_BODY = b" " * 1_100_000


def request(body: bytes, length: int | None = None) -> bytes:
    """Return the bytes of a POST request. `length` overrides its Content-Length."""
    head = "POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body


def translate_request(*texts: str) -> bytes:
    return request(json.dumps({"texts": texts}).encode())


class Client:
    """A minimal HTTP client. It must be cheap, because it shares the CPU with the server."""

    def __init__(self, port: int) -> None:
        self._port = port

    async def __aenter__(self) -> Client:
        self._reader, self.writer = await asyncio.open_connection("127.0.0.1", self._port)
        return self

    async def __aexit__(self, *_: object) -> None:
        self.writer.close()

    async def ask(self, message: bytes) -> tuple[int, str | None]:
        """Send a request, and return the status and the first translation of the answer."""
        self.writer.write(message)
        head = await self._reader.readuntil(b"\r\n\r\n")
        body = await self._reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        return int(head.split()[1]), json.loads(body).get("translations", [None])[0]


async def translate(port: int, lines: list[str], clients: int) -> tuple[list[str | None], float]:
    """Send one request for each line. Return the translations and the seconds taken."""
    translations: list[str | None] = [None] * len(lines)

    async def work(indices: Iterator[int]) -> None:
        async with Client(port) as client:
            for index in indices:
                _, translations[index] = await client.ask(translate_request(lines[index]))

    started = time.perf_counter()
    indices = iter(range(len(lines)))
    await asyncio.gather(*(work(indices) for _ in range(clients)))
    return translations, time.perf_counter() - started


async def send_bad_requests(port: int, count: int, line: str) -> bool:
    """Send invalid and abandoned requests. Return whether each answer has the right status."""
    answered = [
        (request(b'{"texts": ['), 422),
        (request(OVERSIZED_BODY), 413),
        (translate_request(*[line] * 999), 422),
    ]
    dropped = [(translate_request(line), None), (request(b'{"te', 50), None)]
    has_right_statuses = True
    for message, status in (answered + dropped) * (count // 5):
        async with Client(port) as client:
            if status:
                has_right_statuses &= (await client.ask(message))[0] == status
            else:
                client.writer.write(message)
    return has_right_statuses


def agrees(translations: list[str | None], expected: list[str]) -> bool:
    """Return whether every line was translated, and at most 1 in 200 differs from `expected`."""
    return (
        None not in translations
        and sum(map(str.__ne__, translations, expected)) <= len(translations) / 200
    )


async def measure(port: int, server: psutil.Process, model: str, lines: list[str]) -> bool:
    """Print the measurements, and return whether they all meet their bounds."""
    translator = Translator.load(model)
    sample = lines[::8]
    expected = translator.translate(lines)
    overheads_ms, speedups = [], []
    is_correct = True
    for _ in range(ROUNDS):
        started = time.perf_counter()
        for line in sample:
            translator.translate([line])
        direct_seconds = (time.perf_counter() - started) / len(sample)
        single_outputs, single_seconds = await translate(port, sample, 1)
        parallel_outputs, seconds = await translate(port, lines, CLIENTS)
        overheads_ms.append(1000 * (single_seconds / len(sample) - direct_seconds))
        speedups.append(len(lines) / seconds / (len(sample) / single_seconds))
        is_correct &= agrees(single_outputs, expected[::8]) and agrees(parallel_outputs, expected)
        print(
            f"Translator {1000 * direct_seconds:.1f} ms per line; "
            f"a single request {overheads_ms[-1]:.1f} ms more; "
            f"{CLIENTS} clients {len(lines) / seconds:.0f} requests/s, "
            f"{speedups[-1]:.1f} times a single client; "
            f"{sum(map(str.__eq__, expected, parallel_outputs))} of {len(lines)} lines are equal"
        )

    megabytes = []
    valid_lines = lines[: len(lines) * 4 // 5]
    for _ in range(SOAK_REQUESTS // len(lines)):
        (translations, _), has_right_statuses = await asyncio.gather(
            translate(port, valid_lines, CLIENTS),
            send_bad_requests(port, len(lines) - len(valid_lines), lines[0]),
        )
        is_correct &= has_right_statuses and agrees(translations, expected)
        megabytes.append(round(server.memory_info().rss / 1e6))
    print(
        f"{SOAK_REQUESTS:,} requests, a fifth of them bad. "
        f"All answers right: {is_correct}. MB: {megabytes}"
    )
    is_memory_stable = megabytes[-1] <= 1.05 * megabytes[1]
    return (
        is_correct
        and is_memory_stable
        and statistics.median(overheads_ms) <= 10
        and statistics.median(speedups) >= 4
    )


def main(model: str, source: str) -> int:
    command = [sys.executable, "-m", "transformer", "serve", "--model", model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            matches = (re.search(r"Serving on .*:(\d+)", line) for line in server.stderr)
            port = int(next(filter(None, matches))[1])
            lines = list(iter_lines(Path(source)))[:1000]
            return 0 if asyncio.run(measure(port, psutil.Process(server.pid), model, lines)) else 1
        finally:
            server.terminate()
            print(server.stderr.read(), end="")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
