"""What is settled before a body is parsed: its key, its size, and whether there is room."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import time
from collections.abc import Callable, Iterator
from typing import Any

from starlette.responses import JSONResponse

from transformer.serving.limits import ServerLimits

_BODY_SECONDS = 30


class Refusal(Exception):
    def __init__(self, status: int, detail: str, **headers: str) -> None:
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        self.response = JSONResponse({"detail": detail}, status, named)


class Gate:
    """ASGI middleware around `POST /translate`. It hands the body on whole."""

    def __init__(
        self,
        app: Any,
        limits: ServerLimits,
        api_key: str | None,
        on_answer: Callable[[int, float], None],
    ) -> None:
        self._app, self._limits, self._on_answer = app, limits, on_answer
        self._key = api_key and api_key.encode()
        self._in_hand = 0

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        started = time.perf_counter()

        async def noting_send(message: Any) -> None:
            if message["type"] == "http.response.start":
                self._on_answer(message["status"], time.perf_counter() - started)
            await send(message)

        try:
            self._check_head(dict(scope["headers"]))
            with self._place_in_queue():  # a body that is still arriving takes memory too
                body = await asyncio.wait_for(self._body(receive), _BODY_SECONDS)
                if body is not None:
                    await self._pass_on(scope, body, receive, noting_send)
        except Refusal as refusal:
            await refusal.response(scope, receive, noting_send)
        except asyncio.TimeoutError:
            late = Refusal(408, f"the body took over {_BODY_SECONDS} seconds to arrive.")
            await late.response(scope, receive, noting_send)

    async def _pass_on(self, scope: Any, body: bytes, receive: Any, send: Any) -> None:
        """Until it is answered, or until its client leaves."""
        messages = [{"type": "http.request", "body": body}]

        async def replay() -> Any:
            return messages.pop() if messages else await asyncio.Future()

        work = asyncio.ensure_future(self._app(scope, replay, send))
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((work, leaving), return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            leaving.cancel()

    def _check_head(self, headers: dict[bytes, bytes]) -> None:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        given = token.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
        if self._key and not hmac.compare_digest(given, self._key):
            raise Refusal(
                401, "send the API key as 'Authorization: Bearer KEY'.", WWW_Authenticate="Bearer"
            )
        self._check_size(int(headers.get(b"content-length", 0)))

    def _check_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            raise Refusal(413, f"the body is over the limit of {self._limits.body_bytes:,} bytes.")

    @contextlib.contextmanager
    def _place_in_queue(self) -> Iterator[None]:
        if self._in_hand >= self._limits.queue:
            raise Refusal(503, f"{self._in_hand} requests are waiting already.", Retry_After="1")
        self._in_hand += 1
        try:
            yield
        finally:
            self._in_hand -= 1

    async def _body(self, receive: Any) -> bytes | None:
        """None if the client has left."""
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            self._check_size(len(body))
            if not message.get("more_body"):
                return bytes(body)
        return None
