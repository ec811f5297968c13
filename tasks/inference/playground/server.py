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
from tasks.inference.playground.model_cache import Shelf

_HOST = "127.0.0.1"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",  # Or a browser would keep the page of an older release.
}


def serve(models: Sequence[str], port: int, device: str) -> None:
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        raise UserError(
            f"Cannot use port {port}: {error.strerror}. Choose another --port."
        ) from None
    with listener:
        token = login_links.new_token()
        server = create_server(Shelf(models, device), token)
        link = login_links.link(f"http://{_HOST}:{port}", token)
        print(f"The playground is at {link}\nCtrl-C stops it.", flush=True)
        server.run([listener])


def create_server(shelf: Shelf, token: str) -> uvicorn.Server:
    app = login_links.protected(_routes(shelf), secret.credentials(), token)
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))


def _routes(shelf: Shelf) -> FastAPI:
    app = FastAPI(openapi_url=None)
    in_turn = threading.Lock()  # A bundle serves one caller at a time.

    @app.get("/api/models")
    def models() -> dict[str, Any]:
        return {"given": shelf.given, "offered": shelf.menu()}

    @app.get("/api/model")
    def model(uri: str) -> dict[str, Any]:
        with in_turn:
            return shelf.open(uri).describe()

    @app.post("/api/preview")
    def preview(upload: Upload) -> dict[str, str]:
        return {"url": upload.preview()}

    @app.post("/api/answer/{tab}")
    def respond(tab: Tab, question: Question) -> Answer:
        with in_turn:
            return answer(tab, shelf.open(question.model), question)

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
    message = str(error)
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        message = f"{first['loc'][-1]}: {first['msg']}."
    return JSONResponse({"error": message}, 400)
