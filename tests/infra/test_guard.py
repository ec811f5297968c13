"""The rules by which a server tells its own pages and scripts from foreign ones."""

import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from infra.services import guard, login_links

OWN = [
    {},
    {"Origin": "http://127.0.0.1:4200"},
    {"Origin": "http://localhost:4200", "Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "empty"},
    {"Host": "LOCALHOST:9000", "Origin": "http://localhost:9000"},  # Through an SSH tunnel.
    {"Host": "[::1]:4200"},
    {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},  # A link from elsewhere.
]
FOREIGN = [
    {"Origin": "https://example.com"},
    {"Origin": "null"},
    {"Origin": ""},
    {"Origin": "http://127.0.0.1:8888"},
    {"Origin": "http://localhost.example.com:4200"},
    {"Origin": "http://[::1"},
    {"Host": "example.com:4200"},
    {"Host": "example.com:4200", "Origin": "http://example.com:4200"},
    {"Host": "127.0.0.1.example.com"},
    {"Host": ""},
    {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"},
]


def client_of(protect=guard.refusing_foreign_pages):
    async def greet(socket):
        await socket.accept()
        await socket.send_text("hello")

    routes = [Route("/{path:path}", lambda _: Response()), WebSocketRoute("/socket", greet)]
    app = protect(Starlette(routes=routes))
    return TestClient(app, headers={"Host": "127.0.0.1:4200"})


def greeting(client, headers):
    with client.websocket_connect("/socket", headers=dict(headers)) as socket:
        return socket.receive_text()


@pytest.mark.parametrize("headers", OWN, ids=str)
def test_scripts_and_the_servers_own_pages_get_in(headers):
    with client_of() as client:
        assert greeting(client, headers) == "hello"
        assert client.get("/page", headers=headers).status_code == 200


@pytest.mark.parametrize("headers", FOREIGN, ids=str)
def test_foreign_pages_do_not(headers):
    client = client_of()
    assert client.get("/page", headers=headers).status_code == 403
    with pytest.raises(WebSocketDisconnect):
        greeting(client, headers)


def test_a_proxy_gets_in_once_it_is_named(monkeypatch):
    proxied = {"Host": "lab.example.com", "Origin": "https://lab.example.com"}
    assert "TESSERA_ALLOWED_HOSTS" in client_of().get("/page", headers=proxied).text
    monkeypatch.setenv("TESSERA_ALLOWED_HOSTS", "other, Lab.example.com:443")
    assert client_of().get("/page", headers=proxied).status_code == 200
    assert {client_of().get("/page", headers=each).status_code for each in FOREIGN} == {403}


def test_a_published_server_has_any_name_and_still_refuses_other_sites():
    client = client_of(lambda app: guard.refusing_foreign_pages(app, is_published=True))
    named = {"Host": "gpu7:5001"}
    assert client.get("/page", headers=named | {"Origin": "http://gpu7:5001"}).status_code == 200
    assert client.get("/page", headers=named | FOREIGN[0]).status_code == 403


def protected(password="open: sesame", token="abc"):
    login = f"tessera:{password}"
    return client_of(lambda app: login_links.protected(app, login, token, ["/health"]))


def test_a_password_is_needed_for_all_but_the_open_paths():
    client = protected()
    assert client.get("/page").headers["WWW-Authenticate"].startswith("Basic")
    assert client.get("/page", auth=("tessera", "open")).status_code == 401
    assert client.get("/page", auth=("tessera", "open: sesame")).status_code == 200
    assert client.get("/health").status_code == 200
    assert client.get("/health", headers=FOREIGN[0]).status_code == 403
    with pytest.raises(WebSocketDisconnect):
        greeting(client, {})


def test_the_link_logs_in_for_as_long_as_the_password_stays_the_same():
    client = protected()
    for stale in ("", "ab", "é"):
        assert client.get("/", params={"token": stale}).status_code == 401
    assert protected(token="").get("/?token=").status_code == 401

    answer = client.get("/?token=abc", follow_redirects=False)
    assert (answer.status_code, answer.headers["Location"]) == (303, "./")
    cookie, _, attributes = answer.headers["Set-Cookie"].partition(";")
    assert "HttpOnly" in attributes and "sesame" not in cookie
    logged_in = {"Cookie": f"other=1; {cookie}"}
    restarted = protected(token="new")
    assert restarted.get("/page", headers=logged_in).status_code == 200
    assert restarted.get("/page", headers=logged_in | FOREIGN[3]).status_code == 403
    assert protected(password="changed").get("/page", headers=logged_in).status_code == 401
