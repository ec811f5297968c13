"""Links that log a browser in, as Jupyter's do.

A link is printed, and so may end up in a log. It therefore holds no password, only a random token
that is worthless once its server has stopped. A browser that follows it gets a cookie that is
derived from the password, and so stays logged in across restarts.
"""

import hashlib
import secrets
from collections.abc import Collection

from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp

from infra.services import guard

_COOKIE_SECONDS = 30 * 86400
_HASH_ROUNDS = 100_000


def new_token() -> str:
    return secrets.token_hex(16)


def link(address: str, token: str) -> str:
    return f"{address}/?token={token}"


def protected(app: ASGIApp, login: str, token: str, open_paths: Collection[str] = ()) -> ASGIApp:
    """Wrap `app` so that only scripts with `login` and logged-in browsers reach it."""
    app = guard.requiring_login(app, login, open_paths, _cookie(login))
    app = with_login_link(app, login, token)
    return guard.refusing_foreign_pages(app)


def with_login_link(app: ASGIApp, login: str, token: str, script: str = "") -> ASGIApp:
    """Answer the link with the cookie, and send the browser to the front page after `script`.

    Every other request, including one with a stale token, is left to `app`.
    """
    headers = {
        "set-cookie": (
            f"{_cookie(login)}; Max-Age={_COOKIE_SECONDS}; Path=/; HttpOnly; SameSite=Lax"
        ),
        "cache-control": "no-store",
        "referrer-policy": "no-referrer",
    }
    page = f'<!doctype html><script>{script}location.replace("./" + location.hash);</script>'

    def log_in(request: HTTPConnection) -> Response | None:
        if request["path"] != "/" or not guard.is_same(
            request.query_params.get("token", ""), token
        ):
            return None
        return HTMLResponse(page, 200, headers) if script else RedirectResponse("./", 303, headers)

    return guard.intercepting(app, log_in)


def _cookie(login: str) -> str:
    """Return the NAME=VALUE that marks a browser as logged in.

    A browser sends a host's cookies to all of its ports. So the value must not give the password
    away, and the name differs between passwords, for people who use several homes.
    """
    hashed = hashlib.pbkdf2_hmac("sha256", login.encode(), b"tessera cookie", _HASH_ROUNDS).hex()
    return f"tessera-{hashed[:8]}={hashed[8:]}"
