"""A fake of Google's side: queued resources in their documented states, and what a VM can ask."""

import datetime
import http.server
import json
import threading
import time
from dataclasses import dataclass, field
from urllib.parse import parse_qs, urlsplit

from google.cloud import tpu_v2

from tests.devices.support import free_port
from tests.tpu.machine import Machine

_TYPE = "type.googleapis.com/google.cloud.tpu.v2.QueuedResource"
_TOKEN = "secret-of-the-fake"
_PATH = ("CREATING", "WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE")


class Refusal(Exception):
    """An HTTP status and a message."""


@dataclass
class Fate:
    """What becomes of one request."""

    refuse: tuple[int, str] | None = None
    answer_late: float = 0
    hold: str | None = None
    """It stays in this state until the test sets None."""
    fail: tuple[int, str] | None = None
    install: str | None = "echo Installed."
    num_hosts: int = 1


@dataclass
class Resource:
    body: dict
    fate: Fate
    state: str = "CREATING"
    machines: list[Machine] = field(default_factory=list)
    created: float = field(default_factory=time.time)

    @property
    def node(self):
        return self.body["tpu"]["nodeSpec"][0]["node"]

    def as_json(self):
        state = {"state": self.state}
        if self.state == "FAILED":
            state["failedData"] = {
                "error": dict(zip(("code", "message"), self.fate.fail, strict=True))
            }
        if self.state == "SUSPENDED":
            state["stateInitiator"] = "SERVICE"
        created = datetime.datetime.fromtimestamp(self.created, datetime.UTC)
        return self.body | {"state": state, "createTime": created.strftime("%Y-%m-%dT%H:%M:%SZ")}

    def end(self, state):
        self.state = state
        for machine in self.machines:
            machine.power_off()


class Cloud:
    def __init__(self, folder):
        self.fates, self.resources, self.history = [], {}, []
        self.deleted_by, self.num_refused_deletions = [], 0
        self.denied, self.routers = set(), []
        self._folder, self._requests, self._lock = folder, set(), threading.RLock()
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.cloud, self._closed = self, threading.Event()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        threading.Thread(target=self._advance, daemon=True).start()

    def close(self):
        self._closed.set()
        with self._lock:
            for resource in self.history:
                resource.end("DELETING")
        self._server.shutdown()
        self._server.server_close()

    def preempt(self):
        with self._lock:
            self.history[-1].end("SUSPENDED")

    def answer(self, method, path, query, headers, body):
        machine = headers.get("X-Machine")
        if path.startswith("computeMetadata/"):
            assert headers["Metadata-Flavor"] == "Google"
            return self._metadata(path.rpartition("/")[2], machine)
        if machine and headers.get("Authorization") != f"Bearer {_TOKEN}":
            raise Refusal(401, "Request had invalid authentication credentials.")
        if path.startswith("compute/"):
            return {"items": self.routers, "defaultServiceAccount": "vm@example.com"}
        if path == "v3/iam:troubleshoot":
            denied = body["accessTuple"]["permission"] in self.denied
            return {"overallAccessState": "CANNOT_ACCESS" if denied else "CAN_ACCESS"}
        name = path.removeprefix("v2/")
        if "/acceleratorTypes/" in name:
            if "v5litepod" not in name:
                raise Refusal(404, "Not found.")
            return {"name": name}
        if method == "POST":
            return self._create(name, query, body)
        with self._lock:
            if name.endswith("/queuedResources"):
                return {"queuedResources": [each.as_json() for each in self.resources.values()]}
            resource = self.resources.get(name.replace("/nodes/", "/queuedResources/"))
            if resource is None:
                raise Refusal(404, f"Resource '{name}' was not found.")
            if method == "DELETE":
                return self._delete(resource, query.get("force") == "true", machine)
            found = resource.as_json()
            return {"name": name, "createTime": found["createTime"]} if "/nodes/" in name else found

    def _metadata(self, key, machine):
        number, host = map(int, machine.split("/"))
        peers = ["unknown:unknown:127.0.0.1"] * self.history[number].fate.num_hosts
        token = json.dumps({"access_token": _TOKEN, "expires_in": 3599})
        values = {"agent-worker-number": host, "worker-network-endpoints": ",".join(peers)}
        return str((values | {"token": token})[key])

    def _create(self, collection, query, body):
        parsed = tpu_v2.QueuedResource.from_json(json.dumps(body))  # Unknown fields are refused.
        body = json.loads(tpu_v2.QueuedResource.to_json(parsed))
        name, fate = f"{collection}/{query['queuedResourceId']}", Fate()
        with self._lock:
            if query["requestId"] not in self._requests:
                if name in self.resources:
                    raise Refusal(409, f"Resource '{name}' already exists.")
                fate = self.fates.pop(0) if self.fates else fate
                if fate.refuse:
                    raise Refusal(*fate.refuse)
                self._requests.add(query["requestId"])
                self.resources[name] = Resource(body | {"name": name}, fate)
                self.history.append(self.resources[name])
        time.sleep(fate.answer_late)
        return {"name": "operation", "done": True, "response": {"@type": _TYPE, "name": name}}

    def _delete(self, resource, force, machine):
        if resource.state == "PROVISIONING" or (resource.state == "ACTIVE" and not force):
            self.num_refused_deletions += 1
            raise Refusal(
                400, f"DeleteQueuedResource is not supported when state is {resource.state}."
            )
        if resource.state != "DELETING":
            self.deleted_by.append("vm" if machine else "client")
            resource.state = "DELETING"
        return {"name": "operation"}

    def _advance(self):
        while not self._closed.wait(0.2):
            with self._lock:
                for name, resource in list(self.resources.items()):
                    if resource.state == "DELETING":
                        resource.end("DELETING")
                        del self.resources[name]
                    elif resource.state in _PATH[:-1] and resource.state != resource.fate.hold:
                        self._step(resource)

    def _step(self, resource):
        resource.state = _PATH[_PATH.index(resource.state) + 1]
        if resource.state == "ACTIVE" and resource.fate.fail:
            resource.state = "FAILED"
        if resource.state != "ACTIVE" or self._closed.is_set():
            return
        number, script = self.history.index(resource), resource.node["metadata"]["startup-script"]
        variables = {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "4", "OMP_NUM_THREADS": "1"}
        variables["MASTER_PORT"] = str(free_port())
        for host in range(resource.fate.num_hosts):
            folder, identity = self._folder / f"{number}-{host}", f"{number}/{host}"
            resource.machines.append(
                Machine(folder, identity, script, resource.fate.install, variables)
            )
            resource.machines[-1].boot()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url, status = urlsplit(self.path), 200
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        try:
            answer = self.server.cloud.answer(self.command, url.path[1:], query, self.headers, body)
        except Refusal as refusal:
            status, message = refusal.args
            answer = {"error": {"code": status, "message": message}}
        content = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        try:
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)
        except ConnectionError:  # It gave up waiting, or was switched off.
            pass

    do_POST = do_DELETE = do_GET

    def log_message(self, *arguments):
        pass
