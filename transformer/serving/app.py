"""Builds the FastAPI application and its routes."""

# FastAPI evaluates the routes' annotations, so this module does not postpone them.

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Optional

import prometheus_client as prometheus
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline

from transformer import __version__
from transformer.config.error_messages import complaint
from transformer.serving import events
from transformer.serving.admission import ActiveRequests, AdmissionMiddleware
from transformer.serving.fast_path import FastPathMiddleware
from transformer.serving.limits import ServerLimits
from transformer.serving.metrics import ServerMetrics
from transformer.serving.schemas import (
    Problem,
    TranslationAnswer,
    TranslationRequest,
)
from transformer.serving.service import TranslationService
from transformer.translation.translator import Translator
from transformer.utils.errors import RunError, UserError

_PAGE = Path(__file__).with_name("page.html")
_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
)
_RESPONSES: Any = {
    200: {"content": {events.MEDIA_TYPE: {}}},
    **{status: {"model": Problem} for status in (401, 413, 422, 503)},
}


def make_app(translator: Translator, limits: ServerLimits, api_key: Optional[str]) -> FastAPI:
    """Return the application that serves `translator`. With no `api_key`, anyone can use it."""
    metrics = ServerMetrics()
    service = TranslationService(translator, limits, metrics.batch_texts.observe)
    metrics.waiting_requests.set_function(service.count_waiting)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(service.close)

    # FastAPIOffline serves the scripts and styles of /docs itself, so /docs needs no internet.
    app: FastAPI = FastAPIOffline(
        title="mindseq", version=__version__, lifespan=lifespan, redoc_url=None
    )
    # FastAPI raises status 400 for a body that cannot be decoded as text.
    for error_type in (RequestValidationError, 400, UserError, RunError):
        app.add_exception_handler(error_type, _error_response)

    @app.post(
        "/translate",
        response_model=TranslationAnswer,
        responses=_RESPONSES,
        # This only shows the key in /docs. AdmissionMiddleware checks it.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if api_key else None,
    )
    async def translate(body: TranslationRequest) -> Any:  # type: ignore[valid-type]
        """Return one translation for each text, in the same order."""
        prepared = await service.prepare(body)
        if prepared.streams:
            return events.EventStreamResponse(functools.partial(service.translate, prepared))
        return JSONResponse(await service.translate(prepared))

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Report that the server is ready. It starts to listen only after the model warms up."""
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        """Return the server's metrics in the Prometheus text format."""
        return Response(
            prometheus.generate_latest(metrics.registry), media_type=prometheus.CONTENT_TYPE_LATEST
        )

    @app.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        return HTMLResponse(_PAGE.read_bytes(), headers={"Content-Security-Policy": _PAGE_POLICY})

    # The middleware that is added last runs first.
    app.add_middleware(FastPathMiddleware, endpoint=translate, on_error=_error_response)
    app.state.active_requests = active = ActiveRequests()
    app.add_middleware(
        AdmissionMiddleware,
        limits=limits,
        api_key=api_key,
        active=active,
        on_response=metrics.record_response,
    )
    return app


async def _error_response(_: Request, error: Exception) -> Response:
    """Return a short explanation of an error, which does not repeat the request's body."""
    detail = 'the body should be JSON such as {"texts": ["…"]}, sent as application/json.'
    if isinstance(error, (UserError, RunError)):
        detail = str(error)
    elif isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"][1:]))
        if key and problem["type"] != "json_invalid":
            detail = f"{key[:100]}: {complaint(problem)}."
    printable = detail.encode(errors="backslashreplace").decode()
    return JSONResponse({"detail": printable}, events.error_status(error))
