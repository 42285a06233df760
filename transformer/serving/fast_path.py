"""Passes a valid `POST /translate` straight to its function.

For a short text and a small model, FastAPI's routing and dependencies would take a tenth of the
server's time. FastAPI still gets every other request, and so it explains each invalid body.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response

from transformer.serving.admission import replay_body
from transformer.serving.schemas import TranslationRequest
from transformer.utils.errors import RunError, UserError

_JSON_HEADER = (b"content-type", b"application/json")


class FastPathMiddleware:
    """ASGI middleware that follows `AdmissionMiddleware`, and so gets each body in one message."""

    def __init__(
        self,
        app: Any,
        endpoint: Callable[[Any], Awaitable[Response]],
        on_error: Callable[[Request, Exception], Awaitable[Response]],
    ) -> None:
        self._app = app
        self._endpoint = endpoint
        self._on_error = on_error

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        is_translation = scope.get("method") == "POST" and scope["path"] == "/translate"
        if not is_translation or _JSON_HEADER not in scope["headers"]:
            await self._app(scope, receive, send)
            return
        message = await receive()
        try:
            body = TranslationRequest.model_validate_json(message["body"])
        except ValidationError:
            await self._app(scope, replay_body(message["body"]), send)
            return
        try:
            response = await self._endpoint(body)
            await response(scope, receive, send)
        except (UserError, RunError) as error:
            response = await self._on_error(Request(scope), error)
            await response(scope, receive, send)
