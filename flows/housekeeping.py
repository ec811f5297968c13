"""The flow that clears a storage root of what is no longer needed."""

from typing import Any

from flows.config import RunConfig, load_config
from flows.execution.runs import flow, name_run
from infra.errors import UserError
from infra.tracking import registry
from tasks.maintenance.garbage import collect
from tasks.maintenance.retention import Retention, retention_for
from tasks.maintenance.summary import summary
from tasks.reporting import publish_markdown, say
from tasks.reporting.markdown import code_block


@flow("housekeeping", activity="housekeeping")
def housekeeping(
    storage: str = "",
    keep_days: float = 7,
    remove: bool = False,
    keep_versions: int = 0,
    model: str = "",
    config: str = "",
) -> dict[str, Any]:
    """List, or remove, what no registered version and no live run needs.

    Args:
        storage: The `storage` of the runs. By default, the one in the worker's TESSERA_HOME.
        keep_days: Also keep what is newer than this, such as a stopped run's checkpoints.
        remove: Without this, nothing is removed.
        keep_versions: Delete each model's versions but for this many of the newest, those with an
            alias, and the one that a rollback would return to. With 0, no version is deleted.
        model: Delete only the versions of the model with this name.
        config: A nightly config, whose `storage`, `name` and `housekeeping` settings then hold.
    """
    if config:
        if storage or keep_versions or model:
            raise UserError("With a config, leave storage, keep_versions and model as they were.")
        run = load_config(config)
        keep_days = run.housekeeping.keep_days
        count = run.housekeeping.keep_versions
        remove = remove and count is not None  # Taking the rule out of the file ends the removing.
        # Until its first night there is no such model, which is no mistake.
        retention = Retention(count, run.name) if count and run.name in registry.aliases() else None
        model = run.name
    else:
        run = RunConfig(storage=storage)
        retention = retention_for(keep_versions, model)
    name_run(model=model)
    result = collect(run.root, keep_days, remove, retention)
    lines = summary(result)
    say(lines[-1])
    publish_markdown("garbage", code_block(lines))
    return result
