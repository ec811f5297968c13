"""What every request passes: the password, the choice of its version, and the metrics."""

import time
from urllib.parse import quote

from fastapi import FastAPI
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from infra.services import guard, secret
from tasks.inference.serving.errors import RefusalError
from tasks.inference.serving.following import Follower
from tasks.inference.serving.metrics import Metrics

MODEL_HEADER = "X-Tessera-Model"
_OPEN_PATHS = ("/health", "/ping", "/live")
"""A container's probe has no password. Without it, these say one word and name no model."""
_HOW_TO_LOG_IN = (
    "Give the server's password as the API key, or with the user tessera. That is its "
    "TESSERA_PASSWORD, or else the file called password in its TESSERA_HOME."
)


def gated(api: FastAPI, follower: Follower, metrics: Metrics, is_published: bool) -> ASGIApp:
    """Wrap the routes. They find `is_logged_in` and their `model` in the request's state."""
    logins = (f"Bearer {secret.password()}", guard.basic_authorization(secret.credentials()))

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        given = Headers(scope=scope).get("authorization", "")
        is_logged_in = any(guard.is_same(given, each) for each in logins)
        model = follower.model
        scope["state"] = {"is_logged_in": is_logged_in, "model": model}

        async def send_and_count(message: Message) -> None:
            if message["type"] == "http.response.start":
                if model and is_logged_in:
                    MutableHeaders(scope=message)[MODEL_HEADER] = quote(model.uri, "/:@#+")
                route = scope["route"].path if "route" in scope else "other"
                metrics.requests.labels(route, message["status"]).inc()
                if message["status"] == 200:
                    metrics.request_seconds.labels(route).observe(time.monotonic() - started)
            await send(message)

        app: ASGIApp = api
        if not is_logged_in and scope["path"] not in _OPEN_PATHS:
            refusal = RefusalError(401, _HOW_TO_LOG_IN, code="invalid_api_key")
            app = refusal.response(scope["path"])
        try:
            await app(scope, receive, send_and_count)
        finally:
            scope["state"].clear()  # An idle connection keeps its last scope, and so this version.

    return guard.refusing_foreign_pages(serve, is_published)
