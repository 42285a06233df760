"""Checks the API key, the size of the body and the queue limit before a request is parsed."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import time
from collections.abc import Callable, Iterator
from typing import Any

from starlette.responses import JSONResponse

from transformer.serving.limits import ServerLimits

_BODY_TIMEOUT_SECONDS = 30


class RequestRefusedError(Exception):
    """Raised when a request is refused. It holds the HTTP response to send."""

    def __init__(self, status: int, detail: str, **headers: str) -> None:
        http_headers = {name.replace("_", "-"): value for name, value in headers.items()}
        self.response = JSONResponse({"detail": detail}, status, http_headers)


class AdmissionMiddleware:
    """ASGI middleware that checks each POST request and reads its whole body for the app."""

    def __init__(
        self,
        app: Any,
        limits: ServerLimits,
        api_key: str | None,
        on_response: Callable[[int, float], None],
    ) -> None:
        self._app = app
        self._limits = limits
        self._on_response = on_response
        self._api_key = api_key and api_key.encode()
        self._active_requests = 0

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        start_time = time.perf_counter()

        async def send_and_record(message: Any) -> None:
            if message["type"] == "http.response.start":
                self._on_response(message["status"], time.perf_counter() - start_time)
            await send(message)

        try:
            self._check_headers(dict(scope["headers"]))
            # A body that is still arriving also uses memory, so it counts towards the queue limit.
            with self._queue_slot():
                body = await asyncio.wait_for(self._read_body(receive), _BODY_TIMEOUT_SECONDS)
                if body is not None:
                    await self._run_app(scope, body, receive, send_and_record)
        except RequestRefusedError as refusal:
            await refusal.response(scope, receive, send_and_record)
        except asyncio.TimeoutError:
            detail = f"the body took more than {_BODY_TIMEOUT_SECONDS} seconds to arrive."
            await RequestRefusedError(408, detail).response(scope, receive, send_and_record)

    async def _run_app(self, scope: Any, body: bytes, receive: Any, send: Any) -> None:
        """Run the app on the request, and cancel the app if the client disconnects first."""
        messages = [{"type": "http.request", "body": body}]

        async def replay() -> Any:
            return messages.pop() if messages else await asyncio.Future()

        app_task = asyncio.ensure_future(self._app(scope, replay, send))
        disconnect_task = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((app_task, disconnect_task), return_when=asyncio.FIRST_COMPLETED)
            if app_task.done():
                app_task.result()
        finally:
            app_task.cancel()
            disconnect_task.cancel()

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

    @contextlib.contextmanager
    def _queue_slot(self) -> Iterator[None]:
        if self._active_requests >= self._limits.queue:
            raise RequestRefusedError(
                503,
                f"{self._active_requests} requests are already waiting. Try again later.",
                Retry_After="1",
            )
        self._active_requests += 1
        try:
            yield
        finally:
            self._active_requests -= 1

    async def _read_body(self, receive: Any) -> bytes | None:
        """Return the whole body, or None if the client disconnects."""
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            self._check_size(len(body))
            if not message.get("more_body"):
                return bytes(body)
        return None
