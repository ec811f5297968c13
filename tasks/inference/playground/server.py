"""The playground's routes, and the server on loopback."""

import asyncio
import json
import logging
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles

from infra.errors import InterruptedRunError, UserError
from infra.services import login_links, secret
from models.bundle import Bundle
from models.errors import ModelError
from tasks.inference.playground.handlers import Answer, Question, Tab, answer
from tasks.inference.playground.inputs import Upload
from tasks.inference.playground.model_cache import ModelCache

_log = logging.getLogger(__name__)

_HOST = "127.0.0.1"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",  # Or a browser would keep the page of an older release.
}
_REPORT_EVERY = 0.25  # Seconds.
_MISTAKES = (ModelError, UserError, InterruptedRunError)
_SETTING = re.compile(r"\b(best_of|top_k|top_p|adapter_strength)\b")


def serve(models: Sequence[str], port: int, device: str) -> None:
    """Serve until interrupted. The port is taken first, since loading the models takes long."""
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        raise UserError(
            f"Cannot use port {port}: {error.strerror}. Choose another --port."
        ) from None
    with listener:
        token = login_links.new_token()
        routes = _routes(ModelCache(models, device))
        app = login_links.protected(routes, secret.credentials(), token)
        # Ctrl-C does not wait for a long drawing.
        config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        link = login_links.link(f"http://{_HOST}:{port}", token)
        print(f"The playground is at {link}\nCtrl-C stops it.", flush=True)
        server.run([listener])


def _routes(cache: ModelCache) -> FastAPI:
    app = FastAPI(openapi_url=None)
    worker = ThreadPoolExecutor(1)  # A bundle serves one caller at a time.

    @app.get("/api/models")
    def models() -> dict[str, Any]:
        return {"given": cache.given, "offered": cache.menu()}

    @app.get("/api/model")
    async def model(uri: str) -> dict[str, Any]:
        return await asyncio.wrap_future(worker.submit(lambda: cache.open(uri).describe()))

    @app.post("/api/preview")
    def preview(upload: Upload) -> dict[str, str]:
        return {"url": upload.preview()}

    @app.post("/api/answer/{tab}")
    def respond(tab: Tab, question: Question) -> Response:
        def work() -> Answer:
            return answer(tab, cache.open(question.model), question)

        return StreamingResponse(_reports_on(work, worker), media_type="application/jsonl")

    @app.middleware("http")
    async def add_headers(
        request: Request, call: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        try:
            response = await call(request)
        except Exception as error:
            response = _refusal(request, error)
        response.headers.update(_HEADERS)
        return response

    app.add_exception_handler(RequestValidationError, _refusal)
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


async def _reports_on(work: Callable[[], Answer], worker: Executor) -> AsyncIterator[str]:
    """Yield lines of JSON: the progress of some work, and then its answer or its error.

    The progress is null until the work begins. If the page stops listening, because it was
    closed or its user cancelled, the work ends at its next step.
    """
    share: float | None = None
    is_abandoned = False

    def on_progress(done: float) -> None:
        nonlocal share
        share = done
        if is_abandoned:
            raise CancelledError

    def watched() -> Answer:
        with Bundle.watch(on_progress):
            return work()

    future = asyncio.wrap_future(worker.submit(watched))
    try:
        while not future.done():
            yield json.dumps({"progress": share}) + "\n"
            await asyncio.wait([future], timeout=_REPORT_EVERY)
    finally:
        is_abandoned = True
        future.cancel()  # This does nothing to one that is done.
    error = future.exception()
    last = {"error": _in_words(error)} if error else {"answer": asdict(future.result())}
    yield json.dumps(last) + "\n"


def _refusal(_: Request, error: Exception) -> Response:
    """Answer with a message that the page shows."""
    status = 400 if isinstance(error, (*_MISTAKES, RequestValidationError)) else 500
    return JSONResponse({"error": _in_words(error)}, status)


def _in_words(error: BaseException) -> str:
    """Say what went wrong and what to do, with settings named as the page labels them."""
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        name = next((each for each in first["loc"][1:] if isinstance(each, str)), "request")
        rule = re.sub(r"^\w+ should", "should", first["msg"]).partition(",")[0]
        is_rule = rule.startswith("should")
        return f"{_label(name)} {rule}." if is_rule else f"{_label(name)} could not be read."
    if isinstance(error, ModelError):
        message = _SETTING.sub(lambda match: _label(match[0]), str(error))
        return message[:1].upper() + message[1:].rstrip(".") + "."
    if isinstance(error, _MISTAKES):
        return str(error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return "The device ran out of memory. Ask for fewer or smaller images, or one model alone."
    _log.error("The playground could not answer.", exc_info=error)
    return "Something unexpected went wrong. The terminal that runs the playground has the details."


def _label(name: str) -> str:
    labels = {"n": "Images", "top_k": "Top-k", "top_p": "Top-p"}
    return labels.get(name, name.replace("_", " ").capitalize())
