"""Puts the guard in front of `mlflow models serve`, which has no option for middleware.

This runs inside a registered model, where nothing else of Tessera's is installed.
"""

import itertools
import sys

_SERVER_MODULE = "mlflow.pyfunc.scoring_server.app"
_OPEN_PATHS = ("/ping", "/health")


def guard_the_server() -> None:
    """Make the server need the password, if this process is MLflow's model server.

    That server imports the model's code before it builds its app. If there can be no password,
    this raises, and so the server does not start.
    """
    if _SERVER_MODULE not in sys.modules:
        return
    from fastapi import FastAPI  # Whoever only loads the model need not have it.

    from . import guard, secret

    login = secret.credentials()
    # We cannot know the names of a server that is published with `--host` or from a container.
    host = dict(itertools.pairwise(sys.argv)).get("--host")
    is_published = host not in guard.LOOPBACK
    build = FastAPI.build_middleware_stack

    def build_guarded(self: FastAPI) -> guard.ASGIApp:
        app = guard.requiring_login(build(self), login, _OPEN_PATHS)
        return guard.refusing_foreign_pages(app, is_published)

    FastAPI.build_middleware_stack = build_guarded  # type: ignore[method-assign]
    print(
        f"Requests need the user {secret.USER} and the password in {secret.whereabouts()}",
        file=sys.stderr,
    )
