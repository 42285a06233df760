"""Sends a translation as server-sent events while it is being made."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.responses import Response

from transformer.serving.service import OnText
from transformer.utils.errors import RunError, UserError

MEDIA_TYPE = "text/event-stream"
# The last header tells nginx not to collect the events before it passes them on.
_HEADERS = [
    (b"content-type", MEDIA_TYPE.encode()),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def error_status(error: Exception) -> int:
    """Return the HTTP status for an error of a request."""
    return 500 if isinstance(error, RunError) else 422


def error_event(status: int, detail: str) -> bytes:
    return _event("error", {"status": status, "detail": detail})


def _event(name: str, data: dict[str, Any]) -> bytes:
    # The JSON is ASCII, because some clients also end a line at characters such as U+2028.
    return f"event: {name}\ndata: {json.dumps(data)}\n\n".encode()


class EventStreamResponse(Response):
    """Sends `text` events, and then one `done` or `error` event.

    The response starts with its first event. An earlier error is raised, and gets its own status.
    """

    def __init__(self, translate: Callable[[OnText], Awaitable[dict[str, Any]]]) -> None:
        super().__init__()
        self._translate = translate

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        has_started = False

        async def write(events: bytes, is_last: bool = False) -> None:
            nonlocal has_started
            if not has_started:
                has_started = True
                await send({"type": "http.response.start", "status": 200, "headers": [*_HEADERS]})
            await send({"type": "http.response.body", "body": events, "more_body": not is_last})

        async def write_text(pieces: list[tuple[int, str]]) -> None:
            events = (_event("text", {"index": index, "text": text}) for index, text in pieces)
            await write(b"".join(events))

        try:
            last_event = _event("done", await self._translate(write_text))
        except (UserError, RunError) as error:
            if not has_started:
                raise
            last_event = error_event(error_status(error), str(error))
        await write(last_event, is_last=True)
