"""The server's routes, and the bounds on what they take in."""

import asyncio
import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import mlflow
import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message

from models.errors import ModelError
from tasks.inference.serving import openai_api
from tasks.inference.serving.errors import RefusalError
from tasks.inference.serving.following import Follower
from tasks.inference.serving.invocations import invoke
from tasks.inference.serving.metrics import Metrics
from tasks.inference.serving.scheduler import Hangup, Scheduler
from tasks.inference.serving.versions import ServedModel

MAX_BODY_BYTES = 32 * 2**20
_SECONDS_TO_SEND = 120
_CLIENT_LEFT = 499  # As nginx logs it. Nobody receives this reply.


class _Queue:
    """Admits a bounded number of requests, each of which waits for the model on a thread."""

    def __init__(self, size: int) -> None:
        self.num_taken = 0
        self._size = size
        self._threads = ThreadPoolExecutor(size, "request")

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        """Hold a place. It is taken before a body is read, which bounds their memory too."""
        if self.num_taken >= self._size:
            message = f"The server already has {self._size} requests. Ask again in a moment."
            raise RefusalError(429, message, code="rate_limit_exceeded")
        self.num_taken += 1
        try:
            yield
        finally:
            self.num_taken -= 1

    async def run(self, request: Request, work: Callable[[Hangup], Response]) -> Response:
        """Return what `work` does, unless the client leaves first. The body must have been read."""
        hangup = Hangup()
        reply = asyncio.get_running_loop().run_in_executor(self._threads, work, hangup)
        leaving = asyncio.ensure_future(request.receive())  # No other message can come now.
        try:
            either: list[asyncio.Future[Any]] = [reply, leaving]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not reply.done():
                raise ClientDisconnect
            return reply.result()
        finally:
            leaving.cancel()
            reply.cancel()
            hangup.set_result(None)


def create_api(
    follower: Follower, scheduler: Scheduler, metrics: Metrics, queue_size: int
) -> FastAPI:
    api = FastAPI(openapi_url=None)
    queue = _Queue(queue_size)
    metrics.in_progress.set_function(lambda: queue.num_taken)

    def model_of(request: Request) -> ServedModel:
        if request.state.model is None:
            reason = " ".join(follower.problems) or f"{follower.name} is loading."
            raise RefusalError(503, f"No model is served yet. {reason}", code="model_not_ready")
        return request.state.model

    async def draw(request: Request, is_edit: bool) -> Response:
        model = model_of(request)

        def work(fields: dict[str, Any], hangup: Hangup) -> Response:
            call = openai_api.ImageCall(fields, is_edit)
            openai_api.check_model_name(call.model_name, follower.name, model)
            (answer,) = scheduler.answer(model, [call.question], hangup)
            return JSONResponse(call.reply(model, answer))

        with queue.place():
            return await queue.run(request, functools.partial(work, await _fields(request)))

    @api.post("/v1/images/generations")
    async def generations(request: Request) -> Response:
        return await draw(request, is_edit=False)

    @api.post("/v1/images/edits")
    async def edits(request: Request) -> Response:
        return await draw(request, is_edit=True)

    @api.post("/invocations")
    async def invocations(request: Request) -> Response:
        model = model_of(request)
        content_type = request.headers.get("content-type", "")

        def work(body: bytes, hangup: Hangup) -> Response:
            answer_all = functools.partial(scheduler.answer, model, hangup=hangup)
            return invoke(model, body, content_type, answer_all)

        with queue.place():
            return await queue.run(request, functools.partial(work, await _body(request)))

    @api.get("/v1/models")
    async def models(request: Request) -> Response:
        model = request.state.model
        served = [openai_api.describe_model(follower.name, model)] if model else []
        return JSONResponse({"object": "list", "data": served})

    @api.get("/v1/models/{name:path}")
    async def one_model(name: str, request: Request) -> Response:
        model = model_of(request)
        openai_api.check_model_name(name, follower.name, model)
        return JSONResponse(openai_api.describe_model(follower.name, model))

    @api.get("/health")
    @api.get("/ping")
    async def health(request: Request) -> Response:
        """Any server that can draw answers 200, so that an old version stays in service."""
        model = request.state.model
        problems = follower.problems + ([scheduler.problem] if scheduler.problem else [])
        report: dict[str, Any] = {"status": "degraded" if problems else "ok"}
        if model is None:
            report["status"] = "waiting"
        if request.state.is_logged_in:
            report["model"] = model and model.uri
            report["follows"] = follower.name
            report["loading"] = sorted(follower.loading)
            report["problems"] = problems
        return JSONResponse(report, 200 if model else 503)

    @api.get("/live")
    async def live() -> Response:
        """A server that waits for its first champion is alive, and a restart would not help it."""
        return JSONResponse({"status": "alive"})

    @api.get("/version")
    async def version() -> Response:
        """MLflow's clients ask this in order to choose a protocol."""
        return PlainTextResponse(mlflow.__version__)

    @api.get("/metrics")
    async def report_metrics() -> Response:
        content = prometheus_client.generate_latest(metrics.registry)
        return Response(content, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    for kind in (RefusalError, ModelError, HTTPException, ClientDisconnect, Exception):
        api.add_exception_handler(kind, _refuse)
    return api


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RefusalError):
        refusal = error
    elif isinstance(error, ModelError):
        refusal = RefusalError(400, str(error), code="invalid_value")
    elif isinstance(error, HTTPException):
        refusal = RefusalError(error.status_code, f"{error.detail} ({request.url.path})")
    elif isinstance(error, ClientDisconnect):
        refusal = RefusalError(_CLIENT_LEFT, "The client has left.")
    else:  # The server goes on to log it, with its traceback.
        refusal = RefusalError(500, f"The model failed ({type(error).__name__}). See its log.")
    return refusal.response(request["path"])


async def _body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_SECONDS_TO_SEND):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    message = f"A request may have at most {MAX_BODY_BYTES // 2**20} MiB."
                    raise RefusalError(413, message, code="request_too_large")
    except TimeoutError:
        raise RefusalError(408, f"The request took over {_SECONDS_TO_SEND} s to arrive.") from None
    return bytes(body)


async def _fields(request: Request) -> dict[str, Any]:
    """Read a JSON object or a form. Of a form's field that is repeated, the value is a list."""
    body = await _body(request)
    if not request.headers.get("content-type", "").startswith("multipart/form-data"):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(fields := json.loads(body), dict):
                return fields
        raise RefusalError(400, "The body must be a JSON object.", code="invalid_json")

    async def replay() -> Message:
        return {"type": "http.request", "body": body}

    fields = {}
    async with Request(request.scope, replay).form(max_files=20, max_fields=100) as form:
        for name in form:
            given = form.getlist(name)
            values = [each if isinstance(each, str) else await each.read() for each in given]
            fields[name] = values[0] if len(values) == 1 else values
    return fields
