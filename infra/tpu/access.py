"""Checks, made before renting, that the VMs will be able to install, work and remove themselves."""

from collections.abc import Callable
from typing import Any

from infra.errors import UserError, import_extra
from infra.tpu import payload
from infra.tpu.api import TpuApi, credentials
from infra.tpu.config import TpuConfig
from infra.tpu.environment import endpoint, timing
from infra.tpu.refusals import UnavailableError
from infra.tpu.request import split_bucket


class _UnknownError(Exception):
    """The user's own account may not see the answer."""


def check_settings(config: TpuConfig, root: str) -> None:
    """What can be checked without a network."""
    if unset := [name for name in ("project", "zone", "type") if not getattr(config, name)]:
        flags = " ".join(f"--set compute.tpu.{name}={name.upper()}" for name in unset)
        raise UserError(f"To rent a TPU slice, add {flags}. See docs/tpu.md.")
    _ = config.runtime_version
    split_bucket(root)
    payload.requirements()


def check_project(config: TpuConfig, root: str) -> list[str]:
    """Raise for what is known to be wrong, and return warnings of what could not be found out."""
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
        "the VMs may use the bucket": lambda: project.check_bucket(split_bucket(root)[0]),
    }
    warnings = []
    for claim, check in checks.items():
        try:
            check()
        except _UnknownError as error:
            warnings.append(f"Could not check that {claim}: {error} See docs/tpu.md.")
    return warnings


class _Project:
    def __init__(self, config: TpuConfig) -> None:
        self._config = config
        requests = import_extra("google.auth.transport.requests", "tpu")
        self._session = requests.AuthorizedSession(credentials())

    def check_route(self) -> None:
        config = self._config
        if config.external_ips:
            return
        region, network = str(config.zone).rpartition("-")[0], _last(config.network)
        parts = config.network.split("/")
        host = parts[parts.index("projects") + 1] if "projects" in parts[:-1] else config.project
        routers = self._ask("compute", f"compute/v1/projects/{host}/regions/{region}/routers")
        gateways = [
            gateway
            for router in routers.get("items", [])
            if _last(router["network"]) == network
            for gateway in router.get("nats", [])
        ]
        if not any(_serves(each, _last(config.subnetwork or "default")) for each in gateways):
            raise UserError(
                f"The VMs could not install anything: they have no external addresses, and no "
                f"Cloud NAT serves their subnetwork of {network} in {region}. Add one with `gcloud "
                "compute routers nats create`, or set compute.tpu.external_ips=true."
            )

    def check_deletion(self) -> None:
        project, account = self._config.project, self._account()
        resource = f"//cloudresourcemanager.googleapis.com/projects/{project}"
        if not self._may(account, "tpu.nodes.delete", resource):
            raise UserError(
                f"{account} may not delete TPUs, so a slice could outlive a killed flow. Run: "
                f"gcloud projects add-iam-policy-binding {project} "
                f"--member serviceAccount:{account} --role roles/tpu.admin"
            )

    def check_bucket(self, bucket: str) -> None:
        account, resource = self._account(), f"//storage.googleapis.com/projects/_/buckets/{bucket}"
        for verb in ("get", "list", "create", "delete"):
            if not self._may(account, f"storage.objects.{verb}", resource):
                raise UserError(
                    f"{account} may not {verb} objects in gs://{bucket}. Run: gcloud storage "
                    f"buckets add-iam-policy-binding gs://{bucket} "
                    f"--member serviceAccount:{account} --role roles/storage.objectAdmin"
                )

    def _account(self) -> str:
        if self._config.service_account:
            return self._config.service_account
        project = self._ask("compute", f"compute/v1/projects/{self._config.project}")
        if "defaultServiceAccount" not in project:
            raise UserError("The project has no default account. Set compute.tpu.service_account.")
        return project["defaultServiceAccount"]

    def _may(self, account: str, permission: str, resource: str) -> bool:
        access = {"principal": account, "fullResourceName": resource, "permission": permission}
        answer = self._ask("policytroubleshooter", "v3/iam:troubleshoot", {"accessTuple": access})
        state = answer.get("overallAccessState")
        if state not in ("CAN_ACCESS", "CANNOT_ACCESS"):
            raise _UnknownError(f"Policy Troubleshooter answers {state} for {permission}.")
        return state == "CAN_ACCESS"

    def _ask(self, service: str, path: str, body: Any = None) -> Any:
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


def _last(path: str) -> str:
    return path.rpartition("/")[2]


def _serves(gateway: dict[str, Any], subnetwork: str) -> bool:
    if gateway.get("type") == "PRIVATE":
        return False
    everywhere = gateway["sourceSubnetworkIpRangesToNat"].startswith("ALL_SUBNETWORKS")
    return everywhere or any(_last(s["name"]) == subnetwork for s in gateway.get("subnetworks", []))
