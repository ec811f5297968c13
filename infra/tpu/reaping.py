"""Finding and deleting Tessera's slices that nothing else will delete."""

import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from infra.errors import UserError
from infra.tpu.api import DEAD, Slice, TpuApi
from infra.tpu.config import check_form
from infra.tpu.control_files import ControlFiles
from infra.tpu.environment import timing
from infra.tpu.refusals import UnavailableError


def survey(project: str, zone: str | None = None) -> list[dict[str, Any]]:
    """Describe Tessera's slices in one zone, or in all."""
    return list(_survey(project, zone).values())


def reap(
    project: str, zone: str | None = None, ids: Sequence[str] = ()
) -> dict[str, list[dict[str, Any]]]:
    """Delete the stale slices, or else those named. Returns the "deleted" and the "remaining"."""
    rows = _survey(project, zone)
    if unknown := sorted(set(ids) - {found.id for found in rows}):
        raise UserError(
            f"Tessera has no slice {', '.join(unknown)} in {project}, and deletes only those that "
            f"it rented. See `tessera tpu list --project {project}`."
        )
    chosen = [found for found, row in rows.items() if (found.id in ids if ids else row["stale"])]

    def delete(found: Slice) -> bool:
        if ids and found.folder:
            # It keeps a living flow from renting another. Deleting matters more than saying why.
            with contextlib.suppress(Exception):
                ControlFiles(found.folder).stop("reaped")
        return TpuApi(project).delete(found.resource, found.rental)

    result: dict[str, list[dict[str, Any]]] = {"deleted": [], "remaining": []}
    with ThreadPoolExecutor(16) as pool:  # One that refuses must not hold up the others.
        for found, is_gone in zip(chosen, pool.map(delete, chosen), strict=True):
            result["deleted" if is_gone else "remaining"].append(rows[found])
    return result


def _survey(project: str, zone: str | None) -> dict[Slice, dict[str, Any]]:
    """Return each slice with the row that describes it to the user."""
    check_form("project", project)
    check_form("zone", zone)
    try:
        api = TpuApi(project)
        return {found: _describe(api, found) for found in api.slices(zone)}
    except UnavailableError as error:
        raise UserError(f"The Cloud TPU API does not answer: {error}. Try again.") from None


def _describe(api: TpuApi, found: Slice) -> dict[str, Any]:
    row = {name: getattr(found, name) for name in ("id", "name", "zone", "type", "state")}
    hours = (time.time() - found.created) / 3600
    return row | {"hours": round(hours, 2), "stale": _why_stale(api, found)}


def _why_stale(api: TpuApi, found: Slice) -> str | None:
    """Return why a slice should be deleted, or None if it should not."""
    if found.state in DEAD:
        return "preempted" if found.preempted else found.state.lower()
    if found.state == "ACTIVE" and found.max_seconds is not None:
        node = api.node(found)
        if node and time.time() > node.created + found.max_seconds + timing().overdue:
            return "past its deadline"
    with contextlib.suppress(Exception):  # The reaper's account need not see every bucket.
        if found.folder and ControlFiles(found.folder).stop_reason():
            return "given back"
    return None
