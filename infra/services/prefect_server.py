"""`python -m infra.services.prefect_server FD [whole]` serves Prefect's API on an inherited socket.

With `whole`, it also has the UI, the scheduler and Prefect's other services.
"""

import json
import os
import socket
import sys

import uvicorn
from prefect.server.api.server import create_app

from infra.services import guard, login_links, secret
from infra.services.busy_requests import repeating


def _log_in_script(login: str) -> str:
    """Do what Prefect's own login page does, which is to keep the login in the page's storage.

    No other port can read that storage, while every port is sent the cookie. Since this API runs
    commands, it does not accept the cookie, which is set only for the run's links to MLflow.
    """
    encoded = guard.basic_authorization(login).removeprefix("Basic ")
    return f'localStorage.setItem("prefect-password", {json.dumps(encoded)});'


def main() -> None:
    # Prefect checks the password itself, since its UI and its websockets log in their own way.
    app = repeating(create_app(ephemeral="whole" not in sys.argv[2:], final=True))
    if token := os.environ.pop(secret.TOKEN_VARIABLE, ""):
        login = secret.credentials()
        app = login_links.with_login_link(app, login, token, _log_in_script(login))
    config = uvicorn.Config(guard.refusing_foreign_pages(app), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    main()
