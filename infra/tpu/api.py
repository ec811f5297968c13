"""The Cloud TPU API, through the official client. Only slices that Tessera named are seen."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import tenacity

from infra.errors import UserError, import_extra
from infra.tpu import request as labels
from infra.tpu.environment import emulator, endpoint, timing
from infra.tpu.refusals import UnavailableError, explain, explain_failure

Result = TypeVar("Result")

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
    """A queued resource, which is the API's name for a request for a slice and then the slice."""

    resource: str
    """projects/PROJECT/locations/ZONE/queuedResources/ID"""
    state: str
    type: str
    name: str
    """Of the run that asked for it."""
    node: str
    """The ID of its VMs, which the API calls a node."""
    rental: str | None
    """Tells it from other slices that have had its ID. Like the next two, it may not be shown."""
    folder: str | None
    """The URL of its control files."""
    max_seconds: int | None
    """How long it may be active."""
    created: float
    suspended_by: str | None
    """SERVICE if Google took its VMs away, and USER if somebody deleted them."""
    error: tuple[str, str] | None
    """Why it failed: a status code and a message."""

    @property
    def id(self) -> str:
        return self.resource.rpartition("/")[2]

    @property
    def preempted(self) -> bool:
        return self.suspended_by == "SERVICE"

    @property
    def zone(self) -> str:
        return self.resource.split("/")[3]


@dataclass(frozen=True)
class Node:
    """The VMs of an active slice."""

    created: float
    """When the slice's VMs were made, which can be long after it was asked for."""
    state: str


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
    """Repeat a call for as long as the API is unavailable, within reason."""
    return retrying(tenacity.retry_if_exception_type(UnavailableError))(call)


def retrying(condition: tenacity.retry_base) -> tenacity.Retrying:
    """Return a retrier that keeps going for as long as an outage may reasonably last.

    The first tries follow each other quickly, since a cancelled flow has only seconds.
    """
    return tenacity.Retrying(
        retry=condition,
        wait=tenacity.wait_exponential(timing().beat / 10, max=timing().beat),
        stop=tenacity.stop_after_delay(timing().patience),
        reraise=True,
    )


class TpuApi:
    """Each method raises `UserError` for a refusal and `UnavailableError` for an outage."""

    def __init__(self, project: str) -> None:
        self._tpu = import_extra("google.cloud.tpu_v2", "tpu")
        self._errors = import_extra("google.api_core.exceptions", "tpu")
        # The client cannot parse an operation unless the type of its metadata is registered.
        import_extra("google.cloud.common", "tpu")
        self.project = project
        rest = self._tpu.TpuClient.get_transport_class("rest")
        self._client = self._tpu.TpuClient(
            transport=rest(host=endpoint("tpu"), credentials=credentials())
        )

    def offers(self, parent: str, accelerator_type: str) -> bool:
        """Tell whether the zone at `parent` has this type of slice."""
        name = f"{parent}/acceleratorTypes/{accelerator_type}"
        with self._calling() as timeout, contextlib.suppress(self._errors.NotFound):
            self._client.get_accelerator_type(name=name, timeout=timeout)
            return True
        return False

    def create(self, request: dict[str, Any]) -> None:
        """Ask for a slice.

        Afterwards one has that ID, though somebody else may have asked for it.
        """
        from google.protobuf.json_format import ParseError

        message = self._tpu.CreateQueuedResourceRequest.from_json(json.dumps(request))
        with self._calling() as timeout, contextlib.suppress(self._errors.Conflict):
            operation = self._client.create_queued_resource(message, timeout=timeout)
            try:
                operation.exception(timeout)
            except (TimeoutError, ParseError) as error:  # Polling refuses fields that are new.
                if self.get(f"{message.parent}/queuedResources/{message.queued_resource_id}"):
                    return  # From here on, its state tells what the operation would.
                raise UnavailableError(str(error)) from error
            code, text = _status(operation.operation.error)
            if code not in ("OK", "ALREADY_EXISTS"):
                raise explain_failure(code, text, self.project)

    def get(
        self, resource: str, rental: str | None = None, seconds: float | None = None
    ) -> Slice | None:
        """Return a slice, or None if there is none. `seconds` is how long to wait for the answer.

        With `rental`, the result is None once that one is gone, even if another has taken its name.
        """
        with self._calling() as timeout, contextlib.suppress(self._errors.NotFound):
            answer = self._client.get_queued_resource(name=resource, timeout=seconds or timeout)
            found = _ours(answer)
            is_another = found and rental and found.rental not in (None, rental)
            return None if is_another else found
        return None

    def slices(self, zone: str | None = None) -> list[Slice]:
        parent = f"projects/{self.project}/locations/{zone or '-'}"
        with self._calling() as timeout:
            found = self._client.list_queued_resources(parent=parent, timeout=timeout)
            return sorted(filter(None, map(_ours, found)), key=lambda each: each.resource)

    def node(self, found: Slice) -> Node | None:
        name = f"{found.resource.partition('/queuedResources/')[0]}/nodes/{found.node}"
        with self._calling() as timeout, contextlib.suppress(self._errors.NotFound):
            node = self._client.get_node(name=name, timeout=timeout)
            return Node(node.create_time.timestamp(), _name(node.state))
        return None

    def delete(self, resource: str, rental: str | None, was_seen: bool = False) -> bool:
        """Delete a slice and its VMs, and say whether it is gone.

        The API refuses while a slice is being provisioned, sometimes only in the operation that
        it returns. So the state is what is watched, and deletion asked for until it shows.

        A look comes first, to spare another run's slice of the same name. If this rental
        `was_seen` under that name, a slow answer to the first look is not waited for.
        """

        def is_gone(seconds: float | None = None) -> bool:
            found = self.get(resource, rental, seconds)
            if found and found.state != "DELETING":
                self._ask_to_delete(resource)
            return found is None

        if was_seen:
            try:
                if is_gone(timing().glance):
                    return True
            except UnavailableError:
                with contextlib.suppress(UnavailableError):
                    self._ask_to_delete(resource)
        is_there = tenacity.retry_if_result(lambda gone: not gone)
        try:
            return retrying(is_there | tenacity.retry_if_exception_type(UnavailableError))(is_gone)
        except (tenacity.RetryError, UnavailableError):
            return False

    def _ask_to_delete(self, resource: str) -> None:
        refusals = (self._errors.BadRequest, self._errors.Conflict, self._errors.NotFound)
        with self._calling() as timeout, contextlib.suppress(*refusals):
            self._client.delete_queued_resource({"name": resource, "force": True}, timeout=timeout)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[float]:
        """Yield the timeout for a call, and turn the client's errors into ours."""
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
    """Read a queued resource, if its ID is of our form and no label names another owner."""
    named = labels.SLICE_ID.fullmatch(resource.name.rpartition("/")[2])
    if named is None or len(resource.tpu.node_spec) > 1:
        return None
    spec = next(iter(resource.tpu.node_spec), None) or resource.tpu.NodeSpec()
    marks = dict(spec.node.labels)
    if marks.get(labels.OWNER_LABEL, labels.OWNER) != labels.OWNER:
        return None
    if in_id := labels.NODE_ID.fullmatch(spec.node_id):
        marks[labels.RENTAL_LABEL] = in_id["rental"]
        marks[labels.MAX_SECONDS_LABEL] = in_id["max_seconds"]
    max_seconds = marks.get(labels.MAX_SECONDS_LABEL, "")
    state = _name(resource.state.state)
    return Slice(
        resource=resource.name,
        state=state,
        type=spec.node.accelerator_type,
        name=named["name"],
        node=spec.node_id or named[0],
        rental=marks.get(labels.RENTAL_LABEL),
        folder=spec.node.metadata.get(labels.FOLDER_KEY),
        max_seconds=int(max_seconds) if max_seconds.isdigit() else None,
        created=resource.create_time.timestamp() if resource.create_time else time.time(),
        suspended_by=_name(resource.state.state_initiator) if "SUSPEND" in state else None,
        error=_status(resource.state.failed_data.error) if state == "FAILED" else None,
    )


def _name(member: Any) -> str:
    return getattr(member, "name", "UNKNOWN")  # A value newer than the client is a number.


def _status(status: Any) -> tuple[str, str]:
    """Return the name of a status's code, and its message."""
    from google.rpc.code_pb2 import Code

    return Code.Name(status.code), status.message
