"""Sorting Google's errors into those that pass and those that the user must act on."""

from infra.errors import UserError

_SETUP_PAGE = "See docs/guides/tpu.md."
_NO_CAPACITY = ("capacity", "stockout", "not enough resources", "insufficient resources")
_RATE_LIMITS = ("per minute", "per second", "rate limit")
_NO_QUEUE = ("submit requests into this queue", "queueing is not supported")


class UnavailableError(Exception):
    """The API gave no answer that can be acted on. The call may yet have taken effect."""


class NoCapacityError(Exception):
    """The zone cannot supply the slice now."""


def explain_failure(code: str, message: str, project: str) -> Exception:
    """Return the error to raise for a request that was accepted and then failed.

    Google did answer, so this is no outage. It often reports a shortage as a mere internal error.
    """
    error = explain(code, message, project)
    return error if isinstance(error, UserError) else NoCapacityError(message)


def explain(code: str, message: str, project: str) -> Exception:
    """Return the error to raise for a status code, such as PERMISSION_DENIED, and its message."""
    said = f"Google Cloud says: {message}\n"
    text = message.lower()
    if "in_use_addresses" in text:
        return UserError(
            f"{said}Each host takes an external address. Raise that quota, or set up Cloud NAT "
            f"and set compute.tpu.external_ips=false. {_SETUP_PAGE}"
        )
    if any(words in text for words in _NO_QUEUE):  # It comes as PERMISSION_DENIED.
        return UserError(
            f"{said}This is not about roles: {project} has no quota for that type in that zone, "
            "or none for that kind of capacity. Look under IAM & Admin > Quotas in the console, "
            "and set compute.tpu.zone, compute.tpu.type and compute.tpu.capacity to match."
        )
    if code == "RESOURCE_EXHAUSTED" and any(words in text for words in _RATE_LIMITS):
        return UnavailableError(message)
    if code == "RESOURCE_EXHAUSTED" and ("quota" in text or "limit" in text):
        return UserError(
            f"{said}Ask for more under IAM & Admin > Quotas in the console of {project}, or choose "
            "a smaller compute.tpu.type or another zone. Spot and on-demand quotas are separate, "
            f"and a request holds quota until it is deleted: `tessera tpu list --project {project}`"
            " shows Tessera's."
        )
    if any(words in text for words in _NO_CAPACITY):
        return NoCapacityError(message)
    if code == "UNAUTHENTICATED":
        return UserError(f"{said}Sign in with `gcloud auth application-default login`.")
    if code == "PERMISSION_DENIED" and ("has not been used" in text or "disabled" in text):
        return UserError(
            f"{said}Run `gcloud services enable tpu.googleapis.com --project {project}`."
        )
    if code == "PERMISSION_DENIED":
        return UserError(
            f"{said}Your account needs roles/tpu.admin on {project}, and "
            f"roles/iam.serviceAccountUser on the VMs' service account. {_SETUP_PAGE}"
        )
    if code in ("INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "OUT_OF_RANGE"):
        return UserError(f"{said}Check the settings under compute.tpu. {_SETUP_PAGE}")
    return UnavailableError(message)
