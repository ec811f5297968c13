"""`python -m infra.services.prefect_server FD [whole]` serves Prefect's API on an inherited socket.

With `whole`, it also has the UI, the scheduler and Prefect's other services.
"""

import json
import logging
import os
import re
import socket
import sys

import uvicorn
from prefect.server.api.server import create_app
from prefect.server.services.scheduler import schedule_deployments
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from infra.services import guard, login_links, secret
from infra.services.busy_requests import repeating
from infra.services.embedded import has_two_uis

_CHANGES_A_SCHEDULE = re.compile(
    r"/api/deployments/([0-9a-f-]{36}(/schedules(/[0-9a-f-]{36})?|/resume_deployment)?)?"
)


def _scheduling_at_once(app: ASGIApp) -> ASGIApp:
    """Wrap `app` so that the scheduler runs as soon as a schedule has been saved.

    By itself it runs once a minute, and passes over any time that has gone by in between.
    """

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        is_write = scope.get("method") in ("POST", "PATCH")
        changes_a_schedule = is_write and _CHANGES_A_SCHEDULE.fullmatch(scope["path"])
        await app(scope, receive, send)
        if changes_a_schedule:
            try:
                await schedule_deployments()
            except Exception:  # The request has been answered, and the next round tries again.
                logging.getLogger("prefect.server").exception("The scheduler failed.")

    return serve


def _to_the_current_ui(request: HTTPConnection) -> Response | None:
    """Send a link to a run to the UI that the rest uses, unless its reader has chosen the older.

    Prefect does that only for its front page. Its own clients, and our earlier releases, have
    written links that open the older UI.
    """
    path = request["path"]
    if not path.startswith("/runs/flow-run/") or request.cookies.get("prefect_ui_version") == "v1":
        return None
    return RedirectResponse(f"/v2{path}")


def _log_in_script(login: str) -> str:
    """Do what Prefect's own login page does, which is to keep the login in the page's storage.

    No other port can read that storage, while every port is sent the cookie. Since this API runs
    commands, it does not accept the cookie, which is set only for the run's links to MLflow.
    """
    encoded = guard.basic_authorization(login).removeprefix("Basic ")
    return f'localStorage.setItem("prefect-password", {json.dumps(encoded)});'


def main() -> None:
    # Prefect checks the password itself, since its UI and its websockets log in their own way.
    is_whole = "whole" in sys.argv[2:]
    app = repeating(create_app(ephemeral=not is_whole, final=True))
    if is_whole:
        app = _scheduling_at_once(app)
    if is_whole and has_two_uis():
        app = guard.intercepting(app, _to_the_current_ui)
    if token := os.environ.pop(secret.TOKEN_VARIABLE, ""):
        login = secret.credentials()
        app = login_links.with_login_link(app, login, token, _log_in_script(login))
    config = uvicorn.Config(guard.refusing_foreign_pages(app), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    main()
