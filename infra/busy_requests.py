"""Repeating, inside a server, the requests that it was too busy for.

On SQLite, Prefect answers 503 whenever another write lands between a request's read and its write,
and no busy timeout covers that. Its Python client repeats such a request. Its UI does not, and the
user's click is lost.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, MutableMapping
from http import HTTPStatus
from typing import Any

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

_BUSY = HTTPStatus.SERVICE_UNAVAILABLE
_PAUSE_SECONDS = (0.05, 0.3)  # At random, so that two requests do not keep colliding.


def repeating(app: App, seconds: float = 30) -> App:
    """The ASGI `app`, whose 503 reaches the client only once it has lasted for `seconds`."""

    async def serve(scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        deadline = time.monotonic() + seconds
        received: list[Message] = []

        def from_the_start() -> Receive:
            earlier = iter(received.copy())

            async def read() -> Message:
                if (message := next(earlier, None)) is None:
                    received.append(message := await receive())
                return message

            return read

        # Routers write in the scope, so each attempt has its own.
        while not await _answered(app, dict(scope), from_the_start(), send, deadline):
            await asyncio.sleep(random.uniform(*_PAUSE_SECONDS))

    return serve


async def _answered(
    app: App, scope: Message, receive: Receive, send: Send, deadline: float
) -> bool:
    """Make one attempt, of which the client hears nothing if it is a 503 before the deadline."""
    busy = False

    async def send_unless_busy(message: Message) -> None:
        nonlocal busy
        if message["type"] == "http.response.start":
            busy = message["status"] == _BUSY and time.monotonic() < deadline
        if not busy:
            await send(message)

    try:
        await app(scope, receive, send_unless_busy)
    except Exception:
        if not busy:  # Starlette raises an error again after it has answered for it.
            raise
    return not busy
