"""The routes."""

# FastAPI evaluates the routes' annotations, so this module does not postpone them.

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Iterable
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
from transformer.decoding.options import search_options
from transformer.decoding.search.logits_processors import SearchOptions
from transformer.serving.admission import Gate
from transformer.serving.batching import Batcher
from transformer.serving.limits import ServerLimits
from transformer.serving.schemas import Problem, TranslationAnswer, TranslationRequest
from transformer.translation.translator import Translator
from transformer.utils.errors import RunError, UserError

_PAGE = Path(__file__).with_name("page.html")
_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
)
_QUICK_TO_ENCODE = 5000  # characters; more are encoded on another thread
_PROBLEMS: Any = {status: {"model": Problem} for status in (401, 413, 422, 503)}


class _Metrics:
    def __init__(self) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._requests = prometheus.Counter(
            "mindseq_requests", "Answered requests.", ["status"], registry=registry
        )
        self._seconds = prometheus.Histogram(
            "mindseq_request_seconds", "Time to a translation.", registry=registry
        )
        sizes = [2**power for power in range(9)]
        self.batches = prometheus.Histogram(
            "mindseq_batch_texts", "Texts translated together.", buckets=sizes, registry=registry
        )
        self.waiting = prometheus.Gauge(
            "mindseq_waiting_requests", "Requests in the queue.", registry=registry
        )

    def note_answer(self, status: int, seconds: float) -> None:
        self._requests.labels(status).inc()
        if status == 200:
            self._seconds.observe(seconds)


def make_app(translator: Translator, limits: ServerLimits, api_key: Optional[str]) -> FastAPI:
    metrics = _Metrics()
    batcher = Batcher(translator, metrics.batches.observe)
    metrics.waiting.set_function(lambda: batcher.waiting)

    @functools.lru_cache
    def options_for(*given: tuple[str, Any]) -> SearchOptions:
        options = search_options(translator.card, **dict(given))
        if options.beam > limits.beam:
            raise UserError(f"the beam is {options.beam}, and the limit is {limits.beam}.")
        return options

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(batcher.close)

    # This one serves the files of /docs itself.
    app: FastAPI = FastAPIOffline(
        title="mindseq", version=__version__, lifespan=lifespan, redoc_url=None
    )
    app.add_middleware(Gate, limits=limits, api_key=api_key, on_answer=metrics.note_answer)
    for kind in (
        RequestValidationError,
        400,
        UserError,
        RunError,
    ):  # 400 is for a body that is no text
        app.add_exception_handler(kind, _explain)

    @app.post(
        "/translate",
        response_model=TranslationAnswer,
        responses=_PROBLEMS,
        dependencies=[Depends(HTTPBearer(auto_error=False))] if api_key else None,  # for the docs
    )
    async def translate(body: TranslationRequest) -> Any:
        """One translation for each text, in their order."""
        options = options_for(*_given_options(body, limits))
        asked = (body.texts, body.tag, body.target_prefix, options)
        if sum(map(len, [*body.texts, *(body.target_prefix or ())])) < _QUICK_TO_ENCODE:
            requests = translator.requests(*asked)
        else:
            requests = await asyncio.to_thread(translator.requests, *asked)
        found = await batcher.answer(requests, body.n_best or 1, options)
        answer: dict[str, Any] = {"translations": [line.translations[0].text for line in found]}
        if body.n_best:
            answer["n_best"] = [[entry._asdict() for entry in line.translations] for line in found]
        if cut := [at for at, one in enumerate(requests) if one and one.cut_from]:
            answer["cut"] = cut
        if cut_outputs := [index for index, line in enumerate(found) if line.is_cut]:
            answer["cut_outputs"] = cut_outputs
        return JSONResponse(answer)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """The server listens only once the model is warm."""
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        """For Prometheus."""
        return Response(
            prometheus.generate_latest(metrics.registry), media_type=prometheus.CONTENT_TYPE_LATEST
        )

    @app.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        return HTMLResponse(_PAGE.read_bytes(), headers={"Content-Security-Policy": _PAGE_POLICY})

    return app


def _given_options(body: TranslationRequest, limits: ServerLimits) -> Iterable[tuple[str, Any]]:
    if len(body.texts) > limits.texts:
        raise UserError(f"there are {len(body.texts):,} texts, and the limit is {limits.texts:,}.")
    return body.model_dump(exclude={"texts", "tag", "target_prefix"}, exclude_none=True).items()


async def _explain(_: Request, error: Exception) -> Response:
    """One sentence, which does not repeat the body."""
    detail = 'the body should be JSON such as {"texts": ["…"]}, sent as application/json.'
    if isinstance(error, (UserError, RunError)):
        detail = str(error)
    elif isinstance(error, RequestValidationError):
        finding = error.errors()[0]
        key = ".".join(map(str, finding["loc"][1:]))
        if key and finding["type"] != "json_invalid":
            detail = f"{key[:100]}: {complaint(finding)}."
    printable = detail.encode(errors="backslashreplace").decode()
    return JSONResponse({"detail": printable}, 500 if isinstance(error, RunError) else 422)
