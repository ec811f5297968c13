"""Links that log a browser in, as Jupyter's do.

A link is printed, and so may end up in a log. It therefore holds no password, only a random token
that is worthless once its server has stopped. A browser that follows it gets a cookie that is
derived from the password, and so stays logged in across restarts.
"""

import hashlib
import hmac
import os
import secrets
from collections.abc import Collection
from http import HTTPStatus
from urllib.parse import parse_qs

from infra.services import guard
from infra.services.guard import App, Message, Receive, Send, basic_authorization, respond

TOKEN_VARIABLE = "TESSERA_LOGIN_TOKEN"
"""Hands the token to a server's process. Unlike its arguments, other users cannot read this."""
_COOKIE_SECONDS = 30 * 86400
_HASH_ROUNDS = 100_000


def new_token() -> str:
    return secrets.token_hex(16)


def given_token() -> str:
    """Return the token that this process was started with, which its children do not inherit."""
    return os.environ.pop(TOKEN_VARIABLE, "")


def link(address: str, token: str) -> str:
    return f"{address}/?token={token}"


def protected(app: App, login: str, token: str, open_paths: Collection[str] = ()) -> App:
    """Wrap the ASGI `app` so that only scripts with `login` and logged-in browsers reach it."""
    app = guard.requiring_login(app, login, open_paths)
    app = _accepting_cookie(app, login)
    app = with_login_link(app, login, token)
    return guard.refusing_foreign_pages(app)


def with_login_link(app: App, login: str, token: str, script: str = "") -> App:
    """Answer the link with the cookie and a page that runs `script` and then opens the front page.

    Every other request, including one with a stale token, is left to `app`.
    """
    cookie = f"{_cookie(login)}; Max-Age={_COOKIE_SECONDS}; Path=/; HttpOnly; SameSite=Lax"
    headers = {
        "content-type": "text/html; charset=utf-8",
        "set-cookie": cookie,
        "cache-control": "no-store",
        "referrer-policy": "no-referrer",
    }
    page = f'<!doctype html><script>{script}location.replace("./" + location.hash);</script>'

    async def serve(scope: Message, receive: Receive, send: Send) -> None:
        if not _is_link(scope, token):
            await app(scope, receive, send)
        elif script:
            await respond(send, HTTPStatus.OK, headers, page)
        else:
            await respond(send, HTTPStatus.SEE_OTHER, headers | {"location": "./"}, "")

    return serve


def _accepting_cookie(app: App, login: str) -> App:
    """Pass a request that has the cookie on to `app` as if it had the password."""
    wanted = _cookie(login).encode()
    authorization = (b"authorization", basic_authorization(login).encode())

    async def serve(scope: Message, receive: Receive, send: Send) -> None:
        headers = scope.get("headers", ())
        cookies = b";".join(value for name, value in headers if name == b"cookie").split(b";")
        if any(hmac.compare_digest(each.strip(), wanted) for each in cookies):
            others = [each for each in headers if each[0] != b"authorization"]
            scope = {**scope, "headers": [*others, authorization]}
        await app(scope, receive, send)

    return serve


def _is_link(scope: Message, token: str) -> bool:
    if not token or scope["type"] != "http" or scope["path"] != "/":
        return False
    given = parse_qs(scope["query_string"].decode("latin-1")).get("token", [""])[0]
    return hmac.compare_digest(given.encode(), token.encode())


def _cookie(login: str) -> str:
    # A browser sends a host's cookies to all of its ports. So the value must not give the password
    # away, and the name differs between passwords, for people who use several homes.
    hashed = hashlib.pbkdf2_hmac("sha256", login.encode(), b"tessera cookie", _HASH_ROUNDS).hex()
    return f"tessera-{hashed[:8]}={hashed[8:]}"
