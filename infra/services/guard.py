"""Keeping web pages, and people without the password, out of a server.

Any page that a browser shows can send requests to loopback. It cannot hide its `Origin`, and if it
points its own domain at 127.0.0.1 (DNS rebinding), the `Host` gives it away.

This file is copied into registered models, and so imports only the standard library.
"""

import base64
import hmac
import os
from collections.abc import Awaitable, Callable, Collection, Mapping, MutableMapping
from typing import Any
from urllib.parse import urlsplit

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

LOOPBACK = ("127.0.0.1", "localhost", "::1")
_HOW_TO_LOG_IN = (
    "Give the user tessera and the server's password. That is its TESSERA_PASSWORD, or else the "
    "file called password in its TESSERA_HOME, which is ~/.tessera by default."
)


def basic_authorization(login: str) -> str:
    """Return the `Authorization` header for a login of the form USER:PASSWORD."""
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def allowed_hosts() -> list[str]:
    """The names of the user's own proxies."""
    return os.environ.get("TESSERA_ALLOWED_HOSTS", "").lower().replace(",", " ").split()


def requiring_login(app: App, login: str, open_paths: Collection[str] = ()) -> App:
    """Wrap the ASGI `app` so that every path but `open_paths` needs `login`."""
    wanted = basic_authorization(login).encode()

    async def serve(scope: Message, receive: Receive, send: Send) -> None:
        given = _headers(scope).get("authorization", "").encode()
        is_open = scope["type"] == "lifespan" or scope["path"] in open_paths
        if is_open or hmac.compare_digest(given, wanted):
            await app(scope, receive, send)
        else:
            await _refuse(scope, send, 401, _HOW_TO_LOG_IN)

    return serve


def refusing_foreign_pages(app: App, is_published: bool = False) -> App:
    """Wrap the ASGI `app` so that other sites' pages cannot reach it through a browser.

    A server that `is_published` answers to any host name, and otherwise only to loopback's.
    """
    proxies = {_address(f"//{name}")[0] for name in allowed_hosts()} - {None}

    async def serve(scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await app(scope, receive, send)
        elif foreign := _foreign_part(_headers(scope), proxies, is_published):
            advice = "If that is your own proxy, add its name to TESSERA_ALLOWED_HOSTS."
            await _refuse(scope, send, 403, f"{foreign} is refused. {advice}")
        else:
            await app(scope, receive, send)

    return serve


async def respond(send: Send, status: int, headers: Mapping[str, str], text: str) -> None:
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": status, "headers": encoded})
    await send({"type": "http.response.body", "body": text.encode()})


def _headers(scope: Message) -> dict[str, str]:
    return {name.decode(): value.decode("latin-1") for name, value in scope.get("headers", ())}


def _foreign_part(
    headers: dict[str, str], proxies: Collection[str | None], is_published: bool
) -> str | None:
    host, port = _address(f"//{headers.get('host', '')}")  # Any port, since a tunnel has its own.
    own_names = (host,) if is_published else LOOPBACK
    if host not in own_names and host not in proxies:
        return "This Host"
    if "origin" in headers:
        name, origin_port = _address(headers["origin"])
        is_own = name in proxies or (name in own_names and origin_port == port)
        return None if is_own else "This Origin"
    # A frame, an image or a script is fetched with no Origin. A link to us may be followed.
    is_embedded = headers.get("sec-fetch-dest", "document") != "document"
    if is_embedded and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        return "Embedding in another site"
    return None


def _address(url: str) -> tuple[str | None, int | None]:
    try:
        parts = urlsplit(url)
        return parts.hostname, parts.port
    except ValueError:
        return None, None


async def _refuse(scope: Message, send: Send, status: int, reason: str) -> None:
    if scope["type"] == "websocket":  # Closed before it is accepted, the handshake gets a 403.
        await send({"type": "websocket.close"})
        return
    headers = {"content-type": "text/plain"}
    if status == 401:
        headers["www-authenticate"] = 'Basic realm="Tessera", charset="UTF-8"'
    await respond(send, status, headers, f"{reason}\n")
