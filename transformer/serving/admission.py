"""Checks a request before it is parsed, and ends it early if it cannot be completed.

The checks are the API key, the size of the body and the queue limit. A request ends early if its
body is too slow, if its client disconnects, or if the server stops.
"""

from __future__ import annotations

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.responses import JSONResponse

from transformer.serving.events import error_event
from transformer.serving.limits import ServerLimits

_BODY_TIMEOUT_SECONDS = 30
_CLIENT_CLOSED = 499  # This status is never sent, because nobody is there to receive it.


class RequestRefusedError(Exception):
    """Raised when a request is refused. It holds the parts of the HTTP response."""

    def __init__(self, status: int, detail: str, **headers: str) -> None:
        self.status = status
        self.detail = detail
        self.headers = {name.replace("_", "-"): value for name, value in headers.items()}


def replay_body(body: bytes) -> Callable[[], Awaitable[Any]]:
    """Return an ASGI `receive` function that gives the whole body, and then waits forever."""
    messages = [{"type": "http.request", "body": body}]

    async def receive() -> Any:
        return messages.pop() if messages else await asyncio.Future()

    return receive


class _Exchange:
    """One POST request and its response. It belongs to the task that creates it."""

    def __init__(self, receive: Any, send: Any) -> None:
        self.receive = receive
        self._send = send
        self._task: Any = asyncio.current_task()
        self.interruption: RequestRefusedError | None = None
        self.status: int | None = None  # This is set when the response starts.
        self.is_streaming = False

    def interrupt(self, status: int, detail: str, **headers: str) -> None:
        """Cancel whatever the request is waiting for, and refuse the request."""
        if self.interruption is None:
            self.interruption = RequestRefusedError(status, detail, **headers)
            self._task.cancel()

    async def interrupt_on_disconnect(self) -> None:
        await self.receive()
        self.interrupt(_CLIENT_CLOSED, "the client has disconnected.")

    async def send(self, message: Any) -> None:
        await self._send(message)
        self.status = message.get("status", self.status)
        self.is_streaming = message.get("more_body", False)

    async def refuse(self, scope: Any, refusal: RequestRefusedError) -> None:
        if refusal.status == _CLIENT_CLOSED:
            return
        if self.status is None:
            response = JSONResponse({"detail": refusal.detail}, refusal.status, refusal.headers)
            await response(scope, self.receive, self.send)
        elif self.is_streaming:
            event = error_event(refusal.status, refusal.detail)
            await self.send({"type": "http.response.body", "body": event})


class ActiveRequests:
    """The requests that are arriving, waiting or being translated."""

    def __init__(self) -> None:
        self.exchanges: set[_Exchange] = set()

    def refuse_all(self) -> None:
        """End each request with status 503, because the server stops."""
        for exchange in self.exchanges:
            exchange.interrupt(
                503, "the server is stopping. Send the request again.", Retry_After="1"
            )


class AdmissionMiddleware:
    """ASGI middleware that checks each POST request and reads its whole body for the app."""

    def __init__(
        self,
        app: Any,
        limits: ServerLimits,
        api_key: str | None,
        active: ActiveRequests,
        on_response: Callable[[int, float], None],
    ) -> None:
        self._app = app
        self._limits = limits
        self._on_response = on_response
        self._api_key = api_key and api_key.encode()
        self._exchanges = active.exchanges

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        start_time = time.perf_counter()
        exchange = _Exchange(receive, send)
        try:
            self._check_headers(dict(scope["headers"]))
            await self._serve(scope, exchange)
        except RequestRefusedError as refusal:
            await exchange.refuse(scope, refusal)
        if exchange.status is not None:
            self._on_response(exchange.status, time.perf_counter() - start_time)

    async def _serve(self, scope: Any, exchange: _Exchange) -> None:
        if len(self._exchanges) >= self._limits.queue:
            raise RequestRefusedError(
                503,
                f"{len(self._exchanges)} requests are already waiting. Try again later.",
                Retry_After="1",
            )
        # A body that is still arriving also uses memory, so it counts towards the queue limit.
        self._exchanges.add(exchange)
        try:
            await self._run_app(scope, await self._read_body(exchange), exchange)
        except asyncio.CancelledError:
            if exchange.interruption is None:
                raise
            raise exchange.interruption from None
        finally:
            self._exchanges.remove(exchange)

    async def _run_app(self, scope: Any, body: bytes, exchange: _Exchange) -> None:
        watcher = asyncio.create_task(exchange.interrupt_on_disconnect())
        try:
            await self._app(scope, replay_body(body), exchange.send)
        finally:
            watcher.cancel()

    def _check_headers(self, headers: dict[bytes, bytes]) -> None:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        sent_key = token.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
        if self._api_key and not hmac.compare_digest(sent_key, self._api_key):
            raise RequestRefusedError(
                401, "send the API key as 'Authorization: Bearer KEY'.", WWW_Authenticate="Bearer"
            )
        self._check_size(int(headers.get(b"content-length", 0)))

    def _check_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            raise RequestRefusedError(
                413, f"the body is over the limit of {self._limits.body_bytes:,} bytes."
            )

    async def _read_body(self, exchange: _Exchange) -> bytes:
        detail = f"the body took more than {_BODY_TIMEOUT_SECONDS} seconds to arrive."
        loop = asyncio.get_running_loop()
        timeout = loop.call_later(_BODY_TIMEOUT_SECONDS, exchange.interrupt, 408, detail)
        body = bytearray()
        try:
            while (message := await exchange.receive())["type"] == "http.request":
                body += message.get("body", b"")
                self._check_size(len(body))
                if not message.get("more_body"):
                    return bytes(body)
        finally:
            timeout.cancel()
        raise RequestRefusedError(_CLIENT_CLOSED, "the client has disconnected.")
