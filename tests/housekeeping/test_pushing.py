"""`tessera models export --push`, with the Hub's real client and a stand-in on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from tasks import load_bundle
from tasks.inference.publishing.export import _drop_local_paths
from tests.support import tessera_here, tessera_json_here

pytestmark = pytest.mark.slow

TOKEN = "hf_of_the_test"
COMMIT = "c" * 40


class _Handler(BaseHTTPRequestHandler):
    """The routes that an upload through Git LFS uses. The user `me` may write only under `me/`."""

    def do_GET(self):
        hub = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = urlsplit(self.path).path
        hub.requests.append(path)
        if path.startswith("/lfs/"):
            hub.blobs[path.removeprefix("/lfs/")] = body
            return self._send({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._send({"error": "Invalid user token."}, 401)
        if path == "/api/whoami-v2":
            return self._send({"name": "me"})
        if path == "/api/validate-yaml":
            return self._send({})
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            for each in objects:
                each["actions"] = {"upload": {"href": f"{hub.url}/lfs/{each['oid']}"}}
            return self._send({"objects": objects})
        owner, name, action, *_ = [*path.removeprefix("/api/models/").split("/"), ""]
        if (repository := hub.repositories.get(f"{owner}/{name}")) is None:
            return self._send({}, 404, {"X-Error-Code": "RepoNotFound"})
        return getattr(self, f"_{action or 'info'}")(f"{owner}/{name}", repository, body)

    do_POST = do_PUT = do_GET

    def _create(self, asked):
        name = f"{asked['organization']}/{asked['name']}"
        reply = {"url": f"{self.server.url}/{name}"}
        if name in self.server.repositories:
            return self._send(reply, 409)
        if asked["organization"] != "me":
            return self._send({"error": "Not your namespace."}, 403)
        is_private = asked.get("private") or asked.get("visibility") == "private"
        self.server.repositories[name] = SimpleNamespace(is_private=is_private, files={})
        return self._send(reply)

    def _info(self, name, repository, _):
        siblings = [{"rfilename": path} for path in repository.files]
        self._send(
            {"id": name, "sha": COMMIT, "private": repository.is_private, "siblings": siblings}
        )

    def _tree(self, _, repository, __):
        self._send([{"type": "file", "path": p, "size": 1, "oid": "0"} for p in repository.files])

    def _preupload(self, _, __, body):
        files = json.loads(body)["files"]
        for each in files:
            is_large = each["path"].endswith(".safetensors")
            each.update(uploadMode="lfs" if is_large else "regular", shouldIgnore=False)
        self._send({"files": files})

    def _commit(self, name, repository, body):
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "header":
                self.server.messages.append(value["summary"])
            elif line["key"] == "file":
                repository.files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                repository.files[value["path"]] = self.server.blobs[value["oid"]]
            elif line["key"] == "deletedFile":
                del repository.files[value["path"]]
        self._send({"commitUrl": f"{self.server.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT})

    def _send(self, reply, status=200, headers=None):
        content = json.dumps(reply).encode()
        self.send_response(status)
        own = {"Content-Type": "application/json", "Content-Length": len(content)}
        for name, value in (own | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_): ...


@pytest.fixture
def hub(original, monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.repositories = {}
        server.blobs = {}
        server.requests = []
        server.messages = []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setenv("TESSERA_HOME", str(original.home))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        yield server
        server.shutdown()


def push(number, *arguments, **options):
    command = ["models", "export", f"models:/kept/{number}", "--push", *arguments]
    if options:
        return tessera_here(*command, **options).stderr
    return tessera_json_here(*command)


def test_a_push_is_private_whole_and_says_nothing_of_this_machine(hub, original, tmp_path):
    pushed = tessera_json_here(
        "models", "export", original.output("train_dalle"), "--push", "birds"
    )
    assert pushed["url"] == f"{hub.url}/me/birds"
    push(2, "me/tuned")
    assert hub.messages == ["Upload a model", "Upload models:/kept/2"]
    repository = hub.repositories["me/birds"]
    assert repository.is_private
    for secret in (original.home.parent, tmp_path.parent, TOKEN):
        for each in hub.repositories.values():
            assert not [name for name, data in each.files.items() if str(secret).encode() in data]

    mine = dict.fromkeys(["LICENSE", "vae-notes.md", "transformer-fp16.safetensors"], b"Mine")
    repository.files |= mine | {"transformer-00007.safetensors": b"Of an older one"}
    push(3, "me/birds", tmp_path / "out")
    paths = [each for each in (tmp_path / "out").rglob("*") if each.is_file()]
    exported = {str(each.relative_to(tmp_path / "out")): each.read_bytes() for each in paths}
    assert repository.files == exported | mine
    ours, theirs = (load_bundle(each, "cpu") for each in ("models:/kept/3", tmp_path / "out"))
    assert (
        ours.generate("a red circle")[0].tobytes() == theirs.generate("a red circle")[0].tobytes()
    )


def test_nothing_becomes_public_unless_that_is_asked_for(hub):
    hub.repositories["me/open"] = SimpleNamespace(is_private=False, files={})
    hub.repositories["me/shut"] = SimpleNamespace(is_private=True, files={})
    assert "exists and is public, so nothing was uploaded" in push(1, "me/open", status=2)
    assert "exists and is private" in push(1, "me/shut", "--public", status=2)
    assert not any(each.files for each in hub.repositories.values()) and not hub.blobs
    assert push(1, "me/new", "--public")["private"] is False
    assert not hub.repositories["me/new"].is_private


def test_a_token_that_is_missing_wrong_or_not_enough_is_named(hub, tmp_path):
    assert "takes NAME or OWNER/NAME" in push(1, "https://hub/me/x", status=2)
    assert "needs a token" in push(1, "me/x", tmp_path / "out", env={"HF_TOKEN": ""}, status=2)
    assert hub.requests == []
    assert "refuses the token" in push(1, "me/x", tmp_path / "out", env={"HF_TOKEN": 1}, status=2)
    assert "The versions of kept are: 3 @champion, 2, 1." in push(9, "me/x", status=2)
    assert not (tmp_path / "out").exists()
    assert "forbids writing to them/x" in push(1, "them/x", status=2)
    assert hub.repositories == {}


def test_a_merged_pipelines_index_does_not_say_where_its_base_was_loaded_from(tmp_path):
    index = tmp_path / "model_index.json"
    index.write_text(json.dumps({"_class_name": "Pipeline", "_name_or_path": "/home/ann/base"}))
    _drop_local_paths(tmp_path)
    assert json.loads(index.read_text()) == {"_class_name": "Pipeline"}
