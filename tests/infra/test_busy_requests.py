import asyncio

import pytest

from infra.services.busy_requests import repeating

PARTS = [b"first", b"second"]


def app_that_answers(*statuses):
    """Like Starlette, it writes in the scope, and raises after answering for an error."""
    requests = []

    async def app(scope, receive, send):
        status = statuses[min(len(requests), len(statuses) - 1)]
        scope["root_path"] += "/api"
        requests.append((scope["root_path"], [(await receive())["body"] for _ in PARTS]))
        await send({"type": "http.response.start", "status": status})
        await send({"type": "http.response.body", "body": str(status)})
        if status >= 500:
            raise RuntimeError(status)

    return app, requests


def ask(app, heard):
    parts = iter(PARTS)

    async def receive():
        return {"type": "http.request", "body": next(parts)}

    async def send(message):
        heard.append(message.get("status") or message["body"])

    asyncio.run(app({"type": "http", "root_path": ""}, receive, send))


def test_each_attempt_gets_the_whole_request_and_only_the_last_is_heard():
    (app, requests) = app_that_answers(503, 503, 201)
    heard = []
    ask(repeating(app), heard)
    assert requests == [("/api", PARTS)] * 3
    assert heard == [201, "201"]


def test_another_error_is_not_repeated_or_hidden():
    (app, requests) = app_that_answers(500, 201)
    heard = []
    with pytest.raises(RuntimeError, match="500"):
        ask(repeating(app), heard)
    assert (len(requests), heard) == (1, [500, "500"])


def test_a_503_after_the_deadline_is_passed_on():
    (app, requests) = app_that_answers(503, 201)
    heard = []
    with pytest.raises(RuntimeError, match="503"):
        ask(repeating(app, seconds=0), heard)
    assert (len(requests), heard) == (1, [503, "503"])
