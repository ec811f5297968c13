"""Makes MLflow's pages follow a champion's alias that was moved behind Tessera's back."""

import logging
import re

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from infra.tracking import registry, standings

_log = logging.getLogger(__name__)

# Only the UI uses these routes. A program may hold the registry's lock while it waits for a reply.
_READS = re.compile(r"/ajax-api/2\.0/mlflow/(registered-models|model-versions)/(get|search)")
_NAME_IN_FILTER = re.compile(r"name ?= ?'([^']+)'")
_LOCK_SECONDS = 5


def following_aliases(app: ASGIApp) -> ASGIApp:
    """Wrap MLflow's app, so that cards and tags are brought up to date before a page reads them."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and _READS.fullmatch(scope["path"]):
            query = Request(scope).query_params
            in_filter = _NAME_IN_FILTER.fullmatch(query.get("filter", ""))
            await run_in_threadpool(_follow, in_filter[1] if in_filter else query.get("name"))
        await app(scope, receive, send)

    return wrapped


def _follow(name: str | None) -> None:
    try:
        for each in [name] if name else registry.aliases():
            standings.follow_alias(each, _LOCK_SECONDS)
    except Exception:  # The page is still of use, and the next request tries again.
        _log.exception("The cards could not be brought up to date.")
