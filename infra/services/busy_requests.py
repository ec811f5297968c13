"""Repeating, inside a server, the requests that it was too busy for.

On SQLite, Prefect answers 503 whenever another write lands between a request's read and its write,
and no busy timeout covers that. Its Python client repeats such a request. Its UI does not, and the
user's click is lost.
"""

import asyncio
import random
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send


def repeating(app: ASGIApp, seconds: float = 30) -> ASGIApp:
    """Wrap `app` so that its 503 reaches the client only once it has lasted for `seconds`."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        received: list[Message] = []
        deadline = time.monotonic() + seconds
        # Routers write in the scope, so each attempt has a copy.
        while await _is_busy(app, dict(scope), _replaying(received, receive), send, deadline):
            await asyncio.sleep(random.uniform(0.05, 0.3))  # So that two do not keep colliding.

    return serve


async def _is_busy(
    app: ASGIApp, scope: Scope, receive: Receive, send: Send, deadline: float
) -> bool:
    """Make one attempt, of which the client hears nothing if it is a 503 before the deadline."""
    busy = False

    async def send_unless_busy(message: Message) -> None:
        nonlocal busy
        if message["type"] == "http.response.start":
            busy = message["status"] == 503 and time.monotonic() < deadline
        if not busy:
            await send(message)

    try:
        await app(scope, receive, send_unless_busy)
    except Exception:
        if not busy:  # Starlette raises an error again after it has answered for it.
            raise
    return busy


def _replaying(received: list[Message], receive: Receive) -> Receive:
    """Read the request from its start, and add to `received` what no earlier attempt has read."""
    earlier = received.copy()

    async def read() -> Message:
        if earlier:
            return earlier.pop(0)
        received.append(await receive())
        return received[-1]

    return read
