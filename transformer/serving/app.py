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
from transformer.decoding.options import SearchOptions, search_options
from transformer.decoding.search.requests import SearchRequest
from transformer.serving.admission import AdmissionMiddleware
from transformer.serving.batching import Batcher
from transformer.serving.limits import ServerLimits
from transformer.serving.metrics import ServerMetrics
from transformer.serving.schemas import (
    Problem,
    TranslationAnswer,
    TranslationInput,
    TranslationRequest,
)
from transformer.translation.translator import Answer, Translator
from transformer.utils.errors import RunError, UserError

_PAGE = Path(__file__).with_name("page.html")
_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
)
# A request with this many characters is tokenized on another thread, so that it blocks no others.
_THREAD_MIN_CHARACTERS = 5000
_ERROR_RESPONSES: Any = {status: {"model": Problem} for status in (401, 413, 422, 503)}


def make_app(translator: Translator, limits: ServerLimits, api_key: Optional[str]) -> FastAPI:
    """Return the application that serves `translator`. With no `api_key`, anyone can use it."""
    metrics = ServerMetrics()
    batcher = Batcher(translator, metrics.batch_texts.observe)
    metrics.waiting_requests.set_function(lambda: batcher.waiting)

    @functools.lru_cache
    def options_for(*overrides: tuple[str, Any]) -> SearchOptions:
        options = search_options(translator.card, **dict(overrides))
        if options.beam > limits.beam:
            raise UserError(
                f"the request needs a beam of {options.beam}, but the server's limit is "
                f"{limits.beam}. Ask for a smaller beam or fewer samples."
            )
        return options

    async def translate_texts(body: TranslationInput) -> dict[str, Any]:
        if len(body.texts) > limits.texts:
            raise UserError(
                f"the request has {len(body.texts):,} texts, but the server's limit is "
                f"{limits.texts:,}. Split the texts over several requests."
            )
        overrides = body.model_dump(exclude={"texts", "tag", "target_prefix"}, exclude_none=True)
        options = options_for(*overrides.items())
        arguments = (body.texts, body.tag, body.target_prefix, options)
        if sum(map(len, [*body.texts, *(body.target_prefix or ())])) < _THREAD_MIN_CHARACTERS:
            requests = translator.requests(*arguments)
        else:
            requests = await asyncio.to_thread(translator.requests, *arguments)
        answers = await batcher.answer(requests, body.n_best or 1, options)
        return _response_body(requests, answers, include_n_best=bool(body.n_best))

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(batcher.close)

    # FastAPIOffline serves the scripts and styles of /docs itself, so /docs needs no internet.
    app: FastAPI = FastAPIOffline(
        title="mindseq", version=__version__, lifespan=lifespan, redoc_url=None
    )
    app.add_middleware(
        AdmissionMiddleware, limits=limits, api_key=api_key, on_response=metrics.record_response
    )
    # FastAPI raises status 400 for a body that cannot be decoded as text.
    for error_type in (RequestValidationError, 400, UserError, RunError):
        app.add_exception_handler(error_type, _error_response)

    @app.post(
        "/translate",
        response_model=TranslationAnswer,
        responses=_ERROR_RESPONSES,
        # This only shows the key in /docs. AdmissionMiddleware checks it.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if api_key else None,
    )
    async def translate(body: TranslationRequest) -> Any:  # type: ignore[valid-type]
        """Return one translation for each text, in the same order."""
        return JSONResponse(await translate_texts(body))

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

    return app


def _response_body(
    requests: list[Optional[SearchRequest]], answers: list[Answer], include_n_best: bool
) -> dict[str, Any]:
    """Return the fields of `TranslationAnswer`, without the optional fields that are empty."""
    body: dict[str, Any] = {"translations": [answer.translations[0].text for answer in answers]}
    if include_n_best:
        body["n_best"] = [
            [translation._asdict() for translation in answer.translations] for answer in answers
        ]
    if cut := [index for index, request in enumerate(requests) if request and request.cut_from]:
        body["cut"] = cut
    if cut_outputs := [index for index, answer in enumerate(answers) if answer.is_cut]:
        body["cut_outputs"] = cut_outputs
    return body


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
    return JSONResponse({"detail": printable}, 500 if isinstance(error, RunError) else 422)
