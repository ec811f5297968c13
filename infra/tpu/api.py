"""Queued resources through the official client. Only those with Tessera's labels are seen."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from infra.errors import UserError, import_extra
from infra.tpu import request as labels
from infra.tpu.environment import emulator, endpoint, timing
from infra.tpu.refusals import UnavailableError, explain

Result = TypeVar("Result")

QUEUED = ("CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES")
DEAD = ("FAILED", "SUSPENDING", "SUSPENDED", "DELETING")

_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
# Over REST, the client's exceptions carry only the HTTP status.
_CODES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
}


@dataclass(frozen=True)
class Slice:
    resource: str
    """projects/PROJECT/locations/ZONE/queuedResources/ID"""
    state: str
    type: str
    name: str
    """Of the run that asked for it."""
    rental: str
    folder: str | None
    max_seconds: int
    created: float
    preempted: bool
    error: tuple[str, str] | None
    """Why it failed: a status code and a message."""

    @property
    def id(self) -> str:
        return self.resource.rpartition("/")[2]

    @property
    def zone(self) -> str:
        return self.resource.split("/")[3]


def credentials() -> Any:
    auth = import_extra("google.auth", "tpu")
    if emulator():
        return import_extra("google.auth.credentials", "tpu").AnonymousCredentials()
    try:
        return auth.default(scopes=[_SCOPE])[0]
    except auth.exceptions.DefaultCredentialsError:
        raise UserError(
            "There are no Google Cloud credentials here. Run `gcloud auth application-default "
            "login`, or set GOOGLE_APPLICATION_CREDENTIALS."
        ) from None


def patiently(call: Callable[[], Result]) -> Result:
    """Repeat a call for as long as an outage may reasonably last."""
    give_up = time.monotonic() + timing().patience
    while True:
        try:
            return call()
        except UnavailableError:
            if time.monotonic() > give_up:
                raise
        time.sleep(timing().beat)


class TpuApi:
    """Each method raises `UserError` for a refusal and `UnavailableError` for an outage."""

    def __init__(self, project: str) -> None:
        self._tpu = import_extra("google.cloud.tpu_v2", "tpu")
        self._errors = import_extra("google.api_core.exceptions", "tpu")
        self.project = project
        rest = self._tpu.TpuClient.get_transport_class("rest")
        self._client = self._tpu.TpuClient(
            transport=rest(host=endpoint("tpu"), credentials=credentials())
        )

    def offers(self, parent: str, accelerator_type: str) -> bool:
        name = f"{parent}/acceleratorTypes/{accelerator_type}"
        with self._calling() as timeout, contextlib.suppress(self._errors.NotFound):
            self._client.get_accelerator_type(name=name, timeout=timeout)
            return True
        return False

    def create(self, request: dict[str, Any]) -> None:
        """Afterwards a slice has that ID, though it may be one that somebody else asked for."""
        message = self._tpu.CreateQueuedResourceRequest.from_json(json.dumps(request))
        with self._calling() as timeout, contextlib.suppress(self._errors.Conflict):
            self._client.create_queued_resource(message, timeout=timeout).result(timeout)

    def get(self, resource: str, rental: str | None = None) -> Slice | None:
        """With `rental`, None once that one is gone, even if another slice has taken its name."""
        with self._calling() as timeout, contextlib.suppress(self._errors.NotFound):
            found = _ours(self._client.get_queued_resource(name=resource, timeout=timeout))
            return found if found and rental in (None, found.rental) else None
        return None

    def slices(self, zone: str | None = None) -> list[Slice]:
        parent = f"projects/{self.project}/locations/{zone or '-'}"
        with self._calling() as timeout:
            found = self._client.list_queued_resources(parent=parent, timeout=timeout)
            return sorted(filter(None, map(_ours, found)), key=lambda each: each.resource)

    def node_created(self, found: Slice) -> float | None:
        """When the slice's VMs were made, which can be long after it was asked for."""
        name = found.resource.replace("/queuedResources/", "/nodes/")
        with self._calling() as timeout, contextlib.suppress(self._errors.NotFound):
            return self._client.get_node(name=name, timeout=timeout).create_time.timestamp()
        return None

    def delete(self, resource: str, rental: str) -> bool:
        """Delete a slice and its VMs, and say whether it is gone.

        The API refuses while a slice is being provisioned, sometimes only in the operation that
        it returns. So the state is what is watched, and deletion asked for until it shows.
        """
        give_up = time.monotonic() + timing().patience
        refusals = (self._errors.BadRequest, self._errors.Conflict, self._errors.NotFound)
        while time.monotonic() < give_up:
            with contextlib.suppress(UnavailableError):
                found = self.get(resource, rental)
                if found is None:
                    return True
                if found.state != "DELETING":
                    request = {"name": resource, "force": True}
                    with self._calling() as timeout, contextlib.suppress(*refusals):
                        self._client.delete_queued_resource(request, timeout=timeout)
            time.sleep(timing().beat)
        return False

    @contextlib.contextmanager
    def _calling(self) -> Iterator[float]:
        from google.auth.exceptions import RefreshError, TransportError

        try:
            yield timing().request
        except self._errors.GoogleAPICallError as error:
            raise explain(_CODES.get(error.code, ""), error.message, self.project) from None
        except RefreshError as error:
            code = "" if error.retryable else "UNAUTHENTICATED"
            raise explain(code, str(error), self.project) from None
        except (OSError, TransportError, self._errors.RetryError) as error:  # Timeouts too.
            raise UnavailableError(str(error)) from error


def _ours(resource: Any) -> Slice | None:
    from google.rpc.code_pb2 import Code

    if len(resource.tpu.node_spec) != 1:
        return None
    node, state = resource.tpu.node_spec[0].node, resource.state
    max_seconds = node.labels.get(labels.MAX_SECONDS_LABEL, "")
    if node.labels.get(labels.OWNER_LABEL) != labels.OWNER or not max_seconds.isdigit():
        return None
    name = getattr(state.state, "name", "UNKNOWN")  # A state newer than the client is a number.
    error = state.failed_data.error
    return Slice(
        resource=resource.name,
        state=name,
        type=node.accelerator_type,
        name=node.labels.get(labels.NAME_LABEL, ""),
        rental=node.labels.get(labels.RENTAL_LABEL, ""),
        folder=node.metadata.get(labels.FOLDER_KEY),
        max_seconds=int(max_seconds),
        created=resource.create_time.timestamp() if resource.create_time else time.time(),
        preempted=name.startswith("SUSPEND")
        and state.state_initiator == state.StateInitiator.SERVICE,
        error=(Code.Name(error.code), error.message) if name == "FAILED" else None,
    )
