"""The flow that deletes TPU slices which nothing else will. It is meant for a schedule."""

from typing import Any

from flows.execution.runs import flow
from infra.errors import InterruptedRunError
from infra.tpu.reaping import reap
from tasks.reporting import say


@flow("reaper", activity="reaper")
def reaper(project: str, zone: str | None = None) -> dict[str, Any]:
    """Delete Tessera's slices that have failed, been preempted or outlived their deadline.

    Args:
        project: The Google Cloud project's ID.
        zone: Look in this zone only.
    """
    result = reap(project, zone)
    for each in result["deleted"]:
        say(f"Deleted {each['id']} ({each['stale']}).")
    if left := [each["id"] for each in result["remaining"]]:
        raise InterruptedRunError(f"Could not delete {', '.join(left)} yet.")
    return result
