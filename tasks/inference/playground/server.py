"""The playground's routes, and the server on loopback."""

import socket
import threading
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from infra.errors import InterruptedRunError, UserError
from infra.services import login_links, secret
from models.errors import ModelError
from tasks.inference.playground.handlers import Answer, Question, Tab, answer
from tasks.inference.playground.inputs import Upload
from tasks.inference.playground.model_cache import ModelCache

_HOST = "127.0.0.1"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",  # Or a browser would keep the page of an older release.
}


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
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
        link = login_links.link(f"http://{_HOST}:{port}", token)
        print(f"The playground is at {link}\nCtrl-C stops it.", flush=True)
        server.run([listener])


def _routes(cache: ModelCache) -> FastAPI:
    app = FastAPI(openapi_url=None)
    lock = threading.Lock()  # A bundle serves one caller at a time.

    @app.get("/api/models")
    def models() -> dict[str, Any]:
        return {"given": cache.given, "offered": cache.menu()}

    @app.get("/api/model")
    def model(uri: str) -> dict[str, Any]:
        with lock:
            return cache.open(uri).describe()

    @app.post("/api/preview")
    def preview(upload: Upload) -> dict[str, str]:
        return {"url": upload.preview()}

    @app.post("/api/answer/{tab}")
    def respond(tab: Tab, question: Question) -> Answer:
        with lock:
            return answer(tab, cache.open(question.model), question)

    @app.middleware("http")
    async def add_headers(
        request: Request, call: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        response = await call(request)
        response.headers.update(_HEADERS)
        return response

    for kind in (ModelError, UserError, InterruptedRunError, RequestValidationError):
        app.add_exception_handler(kind, _refusal)
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def _refusal(_: Request, error: Exception) -> Response:
    """Answer a user's mistake with status 400, and a message that the page shows."""
    message = str(error)
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        message = f"{first['loc'][-1]}: {first['msg']}."
    return JSONResponse({"error": message}, 400)
