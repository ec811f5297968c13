"""ASGI middleware that keeps web pages, and people without the password, out of a server.

Any page that a browser shows can send requests to loopback. It cannot hide its `Origin`, and if it
points its own domain at 127.0.0.1 (DNS rebinding), the `Host` gives it away.

This file is copied into registered models. It needs only Starlette, which MLflow's server has.
"""

import base64
import hmac
import os
from collections.abc import Callable, Collection
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

LOOPBACK = ("127.0.0.1", "localhost", "::1")
_CHALLENGE = {"www-authenticate": 'Basic realm="Tessera", charset="UTF-8"'}
_HOW_TO_LOG_IN = (
    "Give the user tessera and the server's password. That is its TESSERA_PASSWORD, or else the "
    "file called password in its TESSERA_HOME, which is ~/.tessera by default.\n"
)


def intercepting(app: ASGIApp, answer: Callable[[HTTPConnection], Response | None]) -> ASGIApp:
    """Wrap `app` so that it gets only the requests for which `answer` has no response."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        response = None if scope["type"] == "lifespan" else answer(HTTPConnection(scope))
        if response is None:
            await app(scope, receive, send)
        elif scope["type"] == "websocket":  # Closed before it is accepted, it gets a 403.
            await WebSocketClose()(scope, receive, send)
        else:
            await response(scope, receive, send)

    return serve


def requiring_login(
    app: ASGIApp, login: str, open_paths: Collection[str] = (), cookie: str = ""
) -> ASGIApp:
    """Wrap `app` so that every path but `open_paths` needs `login`, which is USER:PASSWORD.

    If a `cookie` of the form NAME=VALUE is given, it does in place of the login.
    """

    def refusal(request: HTTPConnection) -> Response | None:
        has_login = is_same(request.headers.get("authorization", ""), basic_authorization(login))
        cookies = ";".join(request.headers.getlist("cookie")).split(";")
        has_cookie = any(is_same(each.strip(), cookie) for each in cookies)
        if has_login or has_cookie or request["path"] in open_paths:
            return None
        return PlainTextResponse(_HOW_TO_LOG_IN, 401, _CHALLENGE)

    return intercepting(app, refusal)


def refusing_foreign_pages(app: ASGIApp, is_published: bool = False) -> ASGIApp:
    """Wrap `app` so that other sites' pages cannot reach it through a browser.

    A server that `is_published` answers to any host name, and otherwise only to loopback's.
    """
    proxies = {_host_and_port(f"//{name}")[0] for name in allowed_hosts()} - {None}

    def refusal(request: HTTPConnection) -> Response | None:
        headers = request.headers
        host, port = _host_and_port(f"//{headers.get('host', '')}")
        own_names = (host,) if is_published else LOOPBACK
        if host not in own_names and host not in proxies:  # On any port: a tunnel has its own.
            return _forbidden("This Host")
        if "origin" in headers:
            origin, origin_port = _host_and_port(headers["origin"])
            is_own = origin in proxies or (origin in own_names and origin_port == port)
            return None if is_own else _forbidden("This Origin")
        # A frame, an image or a script is fetched with no Origin. A link to us may be followed.
        is_embedded = headers.get("sec-fetch-dest", "document") != "document"
        if is_embedded and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            return _forbidden("Embedding in another site")
        return None

    return intercepting(app, refusal)


def is_same(given: str, secret: str) -> bool:
    """Compare in constant time. Nothing matches an empty secret."""
    return bool(secret) and hmac.compare_digest(given.encode(), secret.encode())


def basic_authorization(login: str) -> str:
    """Return the `Authorization` header for a login of the form USER:PASSWORD."""
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def allowed_hosts() -> list[str]:
    """Return the names of the user's own proxies."""
    return os.environ.get("TESSERA_ALLOWED_HOSTS", "").lower().replace(",", " ").split()


def _forbidden(what: str) -> Response:
    advice = "If that is your own proxy, add its name to TESSERA_ALLOWED_HOSTS."
    return PlainTextResponse(f"{what} is refused. {advice}\n", 403)


def _host_and_port(url: str) -> tuple[str | None, int | None]:
    try:
        parts = urlsplit(url)
        return parts.hostname, parts.port
    except ValueError:
        return None, None
