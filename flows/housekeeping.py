"""The flow that clears a storage root of what is no longer needed."""

from typing import Any

from flows.config import RunConfig
from flows.execution.runs import flow
from tasks.maintenance.garbage import collect
from tasks.maintenance.summary import summary
from tasks.reporting import publish_markdown, say
from tasks.reporting.markdown import code_block


@flow("housekeeping", activity="housekeeping")
def housekeeping(storage: str = "", keep_days: float = 7, remove: bool = False) -> dict[str, Any]:
    """List, or remove, what no registered version and no live run needs.

    Args:
        storage: The `storage` of the runs. By default, the one in the worker's TESSERA_HOME.
        keep_days: Also keep what is newer than this, such as a stopped run's checkpoints.
        remove: Without this, nothing is removed.
    """
    result = collect(RunConfig(storage=storage).root, keep_days, remove)
    lines = summary(result)
    say(lines[-1])
    publish_markdown("garbage", code_block(lines))
    return result
