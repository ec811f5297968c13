"""The deployments, declared once for `tessera up` and `tessera deploy`."""

import zoneinfo
from collections.abc import Iterator, Sequence
from typing import Any

from prefect import Flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.types.entrypoint import EntrypointType
from prefect.workers.process import ProcessWorker

from flows.batch import batch
from flows.config import load_config, recipes
from flows.evaluation import evaluation
from flows.housekeeping import housekeeping
from flows.notifications import subscribe
from flows.pipeline import pipeline
from flows.precompute import embed, latents
from flows.reaper import reaper
from infra import storage
from infra.errors import UserError
from infra.registry import CHAMPION
from infra.tpu.config import check_form

POOL = "tessera"
_ON_DEMAND: tuple[Flow[..., Any], ...] = (pipeline, evaluation, batch, latents, embed, housekeeping)
_SKIP_WHILE_RUNNING = ConcurrencyLimitConfig(
    limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
)


def declare(
    nightly: Sequence[str], cron: str, timezone: str, tpu_project: str | None, pool: str = POOL
) -> list[RunnerDeployment]:
    """This talks to no server, so that a mistake shows before one is started."""

    def deployment(flow: Flow[..., Any], name: str = "default", **options: Any) -> RunnerDeployment:
        options.setdefault("description", (flow.description or "").partition("\n")[0])
        # By module, since a file's path would tie it to this machine and folder.
        return RunnerDeployment.from_flow(
            flow,
            name,
            work_pool_name=pool,
            entrypoint_type=EntrypointType.MODULE_PATH,
            # A worker runs it in a temporary folder, which would take any output with it.
            job_variables={"env": {storage.START_VARIABLE: storage.absolute(".")}},
            **options,
        )

    declared = [deployment(flow) for flow in _ON_DEMAND]
    for name, parameters in _retrainings(nightly):
        description = f"Retrain {name} from its champion, if its data have changed."
        options = {"parameters": parameters, "description": description, **_every(cron, timezone)}
        declared.append(deployment(pipeline, f"nightly-{name}", **options))
    if tpu_project:
        check_form("project", tpu_project)
        hourly = _every("0 * * * *", timezone)
        declared.append(deployment(reaper, parameters={"project": tpu_project}, **hourly))
    return declared


def register(
    declared: Sequence[RunnerDeployment], pool: str = POOL, notify: Sequence[str] = ()
) -> list[str]:
    """Create or update them on the current server, and return their names."""
    with get_client(sync_client=True) as client:
        for block in notify:
            subscribe(client, block, [flow.name for flow in (*_ON_DEMAND, reaper)])
        try:
            client.read_work_pool(pool)
        except ObjectNotFound:  # Prefect's own command would fetch the template from the web.
            template = ProcessWorker.get_default_base_job_template()
            client.create_work_pool(
                WorkPoolCreate(name=pool, type="process", base_job_template=template)
            )
    for each in declared:
        each.apply()
    return [each.full_name for each in declared]


def _retrainings(configs: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    names = set()
    for config in configs:
        run = load_config(config)
        if run.name in names:
            raise UserError(f"Two nightly configs have the name {run.name}. Give each its own.")
        names.add(run.name)
        if not run.data.source:
            raise UserError(f"{config} has no data.source, which a scheduled run needs.")
        overrides = [] if run.dalle.init else [f"dalle.init={CHAMPION}"]
        place = config if config in recipes() else storage.absolute(config)
        yield run.name, {"config": place, "overrides": overrides}


def _every(cron: str, timezone: str) -> dict[str, Any]:
    try:
        zoneinfo.ZoneInfo(timezone)
    except (KeyError, ValueError):
        raise UserError(f"There is no time zone {timezone!r}. Write it as Europe/Paris.") from None
    try:
        schedule = CronSchedule(cron=cron, timezone=timezone)
    except ValueError:
        raise UserError(f"{cron!r} is not a cron line. Two at night is '0 2 * * *'.") from None
    return {"schedules": [schedule], "concurrency_limit": _SKIP_WHILE_RUNNING}
