"""Checks, made before renting, that the VMs will be able to install, work and remove themselves.

They also warn of a bucket that would cost more than its user expects.
"""

import functools
from collections.abc import Callable
from typing import Any

from infra.errors import UserError, import_extra
from infra.tpu import payload
from infra.tpu.api import TpuApi, credentials
from infra.tpu.config import TpuConfig
from infra.tpu.environment import endpoint, timing
from infra.tpu.refusals import UnavailableError
from infra.tpu.request import split_bucket

# The dual regions that Google has named, whose buckets do not list their parts.
_DUAL_REGIONS = {
    "asia1": ["asia-northeast1", "asia-northeast2"],
    "eur4": ["europe-north1", "europe-west4"],
    "nam4": ["us-central1", "us-east1"],
}
_MONITORING_ROLES = {
    "logging.logEntries.create": "roles/logging.logWriter",
    "monitoring.timeSeries.create": "roles/monitoring.metricWriter",
}


class _UnknownError(Exception):
    """The user's own account may not see the answer."""


def check_settings(config: TpuConfig, root: str) -> None:
    """Raise for the mistakes that can be found without a network."""
    if unset := [name for name in ("project", "zone", "type") if not getattr(config, name)]:
        flags = " ".join(f"--set compute.tpu.{name}={name.upper()}" for name in unset)
        raise UserError(f"To rent a TPU slice, add {flags}. See docs/guides/tpu.md.")
    _ = config.runtime_version  # Each of these raises if it cannot be worked out.
    split_bucket(root)
    payload.requirements()


def check_project(config: TpuConfig, *roots: str) -> list[str]:
    """Raise for what is known to be wrong. Return warnings of what is costly or not known."""
    assert config.project is not None
    try:
        offered = TpuApi(config.project).offers(config.parent, config.accelerator_type)
    except UnavailableError as error:
        raise UserError(f"The Cloud TPU API does not answer: {error}. Check the network.") from None
    if not offered:
        raise UserError(
            f"{config.zone} offers no {config.accelerator_type}. Choose another zone, or a type "
            f"from `gcloud compute tpus accelerator-types list --zone {config.zone}`."
        )
    project = _Project(config)
    checks: dict[str, Callable[[], None]] = {
        "the VMs can reach the package index": project.check_route,
        "the VMs may delete their slice": project.check_deletion,
        "the VMs may write logs and metrics": project.check_monitoring,
    }
    for bucket in dict.fromkeys(split_bucket(root)[0] for root in roots):
        checks[f"the VMs may use gs://{bucket}"] = functools.partial(project.check_bucket, bucket)
        claim = f"gs://{bucket} is in {config.region} and keeps no deleted objects"
        checks[claim] = functools.partial(project.check_bucket_costs, bucket)
    for claim, check in checks.items():
        try:
            check()
        except _UnknownError as error:
            project.warnings.append(
                f"Could not check that {claim}: {error} See docs/guides/tpu.md."
            )
    return project.warnings


class _Project:
    """Asks Google's APIs about the project in which the slice is to be rented."""

    def __init__(self, config: TpuConfig) -> None:
        self._config = config
        self._resource = f"//cloudresourcemanager.googleapis.com/projects/{config.project}"
        self.warnings: list[str] = []
        requests = import_extra("google.auth.transport.requests", "tpu")
        self._session = requests.AuthorizedSession(credentials())

    def check_route(self) -> None:
        """Check that the VMs can reach the internet, directly or through Cloud NAT."""
        config = self._config
        if config.external_ips:
            return
        region = config.region
        network = _last_part(config.network)
        parts = config.network.split("/")
        # A shared network's routers are in the project that hosts it.
        host = parts[parts.index("projects") + 1] if "projects" in parts[:-1] else config.project
        routers = self._ask("compute", f"compute/v1/projects/{host}/regions/{region}/routers")
        gateways = [
            gateway
            for router in routers.get("items", [])
            if _last_part(router["network"]) == network
            for gateway in router.get("nats", [])
        ]
        if not any(_serves(each, _last_part(config.subnetwork or "default")) for each in gateways):
            raise UserError(
                f"The VMs could not install anything: they have no external addresses, and no "
                f"Cloud NAT serves their subnetwork of {network} in {region}. Add one with `gcloud "
                "compute routers nats create`, or set compute.tpu.external_ips=true."
            )

    def check_deletion(self) -> None:
        account = self._account()
        if not self._is_allowed(account, "tpu.nodes.delete", self._resource):
            raise UserError(
                f"{account} may not delete TPUs, so a slice could outlive a killed flow. "
                + self._how_to_grant(account, "roles/tpu.admin")
            )

    def check_monitoring(self) -> None:
        account = self._account()
        for permission, role in _MONITORING_ROLES.items():
            if not self._is_allowed(account, permission, self._resource):
                self.warnings.append(
                    f"{account} lacks {permission}, so Google's console will not show all of the "
                    f"VMs' logs and metrics. {self._how_to_grant(account, role)}"
                )

    def check_bucket(self, bucket: str) -> None:
        account = self._account()
        resource = f"//storage.googleapis.com/projects/_/buckets/{bucket}"
        for verb in ("get", "list", "create", "delete"):
            if not self._is_allowed(account, f"storage.objects.{verb}", resource):
                raise UserError(
                    f"{account} may not {verb} objects in gs://{bucket}. Run: gcloud storage "
                    f"buckets add-iam-policy-binding gs://{bucket} "
                    f"--member serviceAccount:{account} --role roles/storage.objectAdmin"
                )

    def check_bucket_costs(self, bucket: str) -> None:
        """Warn of a bucket that is far from the slice, or that keeps deleted objects."""
        found = self._ask("storage", f"storage/v1/b/{bucket}")
        region = self._config.region
        location = found["location"].lower()
        parts = found.get("customPlacementConfig", {}).get("dataLocations", [])
        if region not in [location, *map(str.lower, parts), *_DUAL_REGIONS.get(location, [])]:
            self.warnings.append(
                f"gs://{bucket} is in {location}, but the slice is in {region}. Google charges for "
                "the shards and checkpoints that pass between them, and they travel more slowly. "
                f"Use a bucket made with --location {region}."
            )
        update = f"Run: gcloud storage buckets update gs://{bucket}"
        if seconds := int(found.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0)):
            self.warnings.append(
                f"gs://{bucket} has soft delete on, so every checkpoint that training replaces is "
                f"billed for {seconds / 86400:g} more days. {update} --clear-soft-delete"
            )
        if found.get("versioning", {}).get("enabled"):
            self.warnings.append(
                f"gs://{bucket} has versioning on, so every checkpoint that training replaces is "
                f"kept and billed. {update} --no-versioning"
            )

    def _how_to_grant(self, account: str, role: str) -> str:
        return (
            f"Run: gcloud projects add-iam-policy-binding {self._config.project} "
            f"--member serviceAccount:{account} --role {role}"
        )

    def _account(self) -> str:
        """Return the email of the service account that the VMs will run as."""
        if self._config.service_account:
            return self._config.service_account
        project = self._ask("compute", f"compute/v1/projects/{self._config.project}")
        if "defaultServiceAccount" not in project:
            raise UserError("The project has no default account. Set compute.tpu.service_account.")
        return project["defaultServiceAccount"]

    def _is_allowed(self, account: str, permission: str, resource: str) -> bool:
        access = {"principal": account, "fullResourceName": resource, "permission": permission}
        answer = self._ask("policytroubleshooter", "v3/iam:troubleshoot", {"accessTuple": access})
        state = answer.get("overallAccessState")
        if state not in ("CAN_ACCESS", "CANNOT_ACCESS"):
            raise _UnknownError(f"Policy Troubleshooter answers {state} for {permission}.")
        return state == "CAN_ACCESS"

    def _ask(self, service: str, path: str, body: Any = None) -> Any:
        """GET a path of a Google service, or POST `body` to it, and return the JSON answer."""
        try:
            response = self._session.request(
                "GET" if body is None else "POST",
                f"{endpoint(service)}/{path}",
                json=body,
                # Without it, a person's credentials count against gcloud's own project.
                headers={"x-goog-user-project": self._config.project},
                timeout=timing().request,
            )
            answer = response.json()
        except OSError as error:
            raise _UnknownError(f"{error}.") from error
        if not response.ok:
            raise _UnknownError(answer.get("error", {}).get("message", response.reason))
        return answer


def _last_part(path: str) -> str:
    return path.rpartition("/")[2]


def _serves(gateway: dict[str, Any], subnetwork: str) -> bool:
    """Tell whether a Cloud NAT gateway connects this subnetwork to the internet."""
    if gateway.get("type") == "PRIVATE":
        return False
    everywhere = gateway["sourceSubnetworkIpRangesToNat"].startswith("ALL_SUBNETWORKS")
    return everywhere or any(
        _last_part(s["name"]) == subnetwork for s in gateway.get("subnetworks", [])
    )
