"""A fake of Google's side: queued resources, their operations, and what a VM can ask.

Each behaviour names where it was seen. "The recording" is Google's own log of requests to the real
API and their replies: mockgcp/mocktpu/testdata/node/crud/_http.log in
GoogleCloudPlatform/k8s-config-connector. It is of nodes, and we know of none of queued resources.
"The guide" is Google's to Multislice, which prints the reply to creating a queued resource.
"The capacity log" is a user's table of real requests: docs/tpu-capacity-log.md in
tiny-aya-simultaneous-translation/model. "The reference" is the API's, as it stands in the
docstrings of google-cloud-tpu. What names no source is our assumption.
"""

import datetime
import http.server
import json
import threading
import time
import uuid
from dataclasses import dataclass, field
from urllib.parse import parse_qs, urlsplit

from google.cloud import tpu_v2

from tests.devices.support import free_port
from tests.tpu.machine import Machine

_TYPES = "type.googleapis.com/google."
_TOKEN = "secret-of-the-fake"
_PATH = ("CREATING", "WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE")


class Refusal(Exception):
    """An HTTP status and a message."""


@dataclass
class Fate:
    """What becomes of one request."""

    refuse: tuple[int, str] | None = None
    """An HTTP status and a message, in reply to the request itself."""
    reject: tuple[int, str] | None = None
    """A gRPC code and a message, in the operation. Users' gcloud output shows code 7 coming so."""
    answer_late: float = 0
    num_polls: float = 0
    """How often the operation is polled before it is done."""
    hold: str | None = None
    """It stays in this state until the test sets None."""
    fail: tuple[int, str] | None = None
    """It goes PROVISIONING, SUSPENDING, FAILED. The capacity log has that twice, once with code 13
    and once with the quota of addresses. By the reference, only FAILED carries the error."""
    news: dict = field(default_factory=dict)
    """Fields that the API has and the client does not know."""
    echoes_labels: bool = False
    """marin-community/marin finds its slices by their labels, so they are not always hidden."""
    install: str | None = "echo Installed."
    is_real: bool = False
    """Whether the hosts run the real job. If not, it does nothing until the test ends it."""
    num_hosts: int = 1
    num_early_hosts: int = 0
    """These boot while the slice is PROVISIONING, as marin-community/marin's pull request 6122
    reports, and the rest when it is ACTIVE. The first list of peers that an early host gets is
    blank, as the metadata of one host were in issue 8743 there."""


@dataclass
class Resource:
    body: dict
    fate: Fate
    state: str = "CREATING"
    initiator: str | None = None
    node_state: str = "READY"
    was_active: bool = False
    machines: list[Machine] = field(default_factory=list)
    created: float = field(default_factory=time.time)
    port: int = field(default_factory=free_port)

    @property
    def spec(self):
        return self.body["tpu"]["nodeSpec"][0]

    @property
    def node(self):
        return self.spec["node"]

    def as_json(self):
        body = self.body
        state = {"state": self.state}
        if self.state == "FAILED":
            state["failedData"] = {"error": _status(self.fate.fail)}
        if self.state.startswith("SUSPEND"):  # The reference gives these two states an initiator.
            state["stateInitiator"] = self.initiator or "SERVICE"
        if self.was_active and not self.fate.echoes_labels:
            # erfanzar/eyvan's gcloud provider reports that labels and metadata are not echoed from
            # then on, and that its slices leaked for days. It goes on finding the node's ID.
            node = {k: v for k, v in self.node.items() if k not in ("labels", "metadata")}
            body = body | {"tpu": {"nodeSpec": [self.spec | {"node": node}]}}
        return body | self.fate.news | {"state": state, "createTime": _timestamp(self.created)}

    def end(self, state):
        self.state = state
        for machine in self.machines:
            machine.power_off()


def _status(error):
    return dict(zip(("code", "message"), error, strict=True))


def _timestamp(seconds):
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class Cloud:
    def __init__(self, folder):
        self.fates = []
        self.resources = {}
        self.history = []
        self.deleted_by = []
        self.num_refused_deletions = 0
        self.denied = set()
        self.routers = []
        self.answering = threading.Event()
        """While it is clear, whoever asks for a slice's state is kept waiting."""
        self.answering.set()
        self._operations = {}
        self._requests = {}
        self._has_asked_for_peers = set()
        self._folder = folder
        self._lock = threading.RLock()
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.cloud = self
        self._closed = threading.Event()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        threading.Thread(target=self._advance, daemon=True).start()

    def close(self):
        self._closed.set()
        self.answering.set()
        with self._lock:
            for resource in self.history:
                resource.end("DELETING")
        self._server.shutdown()
        self._server.server_close()

    def preempt(self):
        """By the reference, it is SUSPENDED by the SERVICE, and stays until it is deleted."""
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
        if "/operations/" in name:
            return self._poll(name)
        if method == "GET":
            self.answering.wait()
        with self._lock:
            if name.endswith("/queuedResources"):
                return {"queuedResources": [each.as_json() for each in self.resources.values()]}
            for each in self.resources.values():
                if name == f"{each.spec['parent']}/nodes/{each.spec['nodeId']}":
                    created = _timestamp(each.created)
                    return {"name": name, "createTime": created, "state": each.node_state}
            resource = self.resources.get(name)
            if resource is None:
                raise Refusal(404, f"Resource '{name}' was not found.")
            if method == "DELETE":
                return self._delete(resource, query.get("force") == "true", machine)
            return resource.as_json()

    def _metadata(self, key, machine):
        number, host = map(int, machine.split("/"))
        fate = self.history[number].fate
        peers = ["unknown:unknown:127.0.0.1"] * fate.num_hosts
        if key == "worker-network-endpoints" and machine not in self._has_asked_for_peers:
            self._has_asked_for_peers.add(machine)
            peers = [] if host < fate.num_early_hosts else peers
        token = json.dumps({"access_token": _TOKEN, "expires_in": 3599})
        values = {"agent-worker-number": host, "worker-network-endpoints": ",".join(peers)}
        return str((values | {"token": token})[key])

    def _create(self, collection, query, body):
        parsed = tpu_v2.QueuedResource.from_json(json.dumps(body))  # Unknown fields are refused.
        body = json.loads(tpu_v2.QueuedResource.to_json(parsed))
        name = f"{collection}/{query['queuedResourceId']}"
        fate = Fate()
        with self._lock:
            if query["requestId"] not in self._requests:
                if name in self.resources:
                    raise Refusal(409, f"Resource '{name}' already exists.")
                fate = self.fates.pop(0) if self.fates else fate
                if fate.refuse:
                    raise Refusal(*fate.refuse)
                if fate.reject:
                    outcome = {"error": _status(fate.reject)}
                else:
                    self.resources[name] = Resource(body | {"name": name}, fate)
                    self.history.append(self.resources[name])
                    kind = {"@type": f"{_TYPES}cloud.tpu.v2.QueuedResource"}
                    outcome = {"response": kind | self.resources[name].as_json()}
                operation = self._operation("create", name, outcome, fate.num_polls)
                self._requests[query["requestId"]] = operation
        time.sleep(fate.answer_late)
        return self._requests[query["requestId"]]

    def _operation(self, verb, target, outcome, num_polls=0):
        """As in the recording and the guide: metadata at first, and the outcome once polled."""
        name = f"{target.partition('/queuedResources/')[0]}/operations/{uuid.uuid4().hex}"
        metadata = {
            "@type": f"{_TYPES}cloud.common.OperationMetadata",
            "apiVersion": "v2",
            "cancelRequested": False,
            "createTime": _timestamp(time.time()),
            "target": target,
            "verb": verb,
        }
        self._operations[name] = [metadata, outcome, num_polls]
        return {"name": name, "metadata": metadata, "done": False}

    def _poll(self, name):
        metadata, outcome, num_polls = self._operations[name]
        if num_polls:
            self._operations[name][2] -= 1
            return {"name": name, "metadata": metadata, "done": False}
        metadata = metadata | {"endTime": _timestamp(time.time())}
        return {"name": name, "metadata": metadata, "done": True} | outcome

    def _delete(self, resource, force, machine):
        # Users' logs quote this refusal for PROVISIONING, and for ACTIVE without `force`.
        in_transition = resource.state in ("PROVISIONING", "SUSPENDING")
        if in_transition or (resource.state == "ACTIVE" and not force):
            self.num_refused_deletions += 1
            raise Refusal(
                400, f"DeleteQueuedResource is not supported when state is {resource.state}."
            )
        if resource.state != "DELETING":
            self.deleted_by.append("vm" if machine else "client")
            # By the reference, `force` deletes the nodes first, and SUSPENDING is their deletion.
            resource.initiator = "USER"
            resource.state = "SUSPENDING" if resource.state == "ACTIVE" else "DELETING"
        outcome = {"response": {"@type": f"{_TYPES}protobuf.Empty"}}
        return self._operation("delete", resource.body["name"], outcome)

    def _advance(self):
        while not self._closed.wait(0.05):
            with self._lock:
                for name, resource in list(self.resources.items()):
                    if resource.state == resource.fate.hold or self._closed.is_set():
                        continue
                    if resource.state == "DELETING":
                        resource.end("DELETING")
                        del self.resources[name]
                    elif resource.state == "SUSPENDING":
                        resource.end("DELETING" if resource.initiator == "USER" else "FAILED")
                    elif resource.state in _PATH[:-1]:
                        self._step(resource)

    def _step(self, resource):
        fate = resource.fate
        state = _PATH[_PATH.index(resource.state) + 1]
        if state == "ACTIVE" and fate.fail:
            state = "SUSPENDING"
        if state == "PROVISIONING":
            self._boot(resource, fate.num_early_hosts)
        if state == "ACTIVE":
            self._boot(resource, fate.num_hosts)
        resource.state = state
        resource.was_active = state == "ACTIVE"

    def _boot(self, resource, num_hosts):
        number = self.history.index(resource)
        script = resource.node["metadata"]["startup-script"]
        num_chips = resource.node["acceleratorType"].rpartition("-")[2]
        variables = {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": num_chips, "OMP_NUM_THREADS": "1"}
        variables["MASTER_PORT"] = str(resource.port)
        for host in range(len(resource.machines), num_hosts):
            folder = self._folder / f"{number}-{host}"
            identity = f"{number}/{host}"
            resource.machines.append(Machine(folder, identity, script, resource.fate, variables))
            resource.machines[-1].boot()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        status = 200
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
