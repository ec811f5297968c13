"""The deployments, declared once for `tessera up` and `tessera deploy`."""

import contextlib
import json
import zoneinfo
from collections.abc import Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import Any

from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import DeploymentUpdate, WorkPoolCreate
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound, ObjectUnsupported, PrefectHTTPStatusError
from prefect.types.entrypoint import EntrypointType
from prefect.workers.process import ProcessWorker

from flows.batch import batch
from flows.comparison import comparison
from flows.config import RunConfig, load_config, recipes
from flows.deploy.notifications import subscribe, upgrade_automations
from flows.evaluation import evaluation
from flows.housekeeping import housekeeping
from flows.pipeline import pipeline
from flows.precompute import embed, latents
from flows.reaper import reaper
from flows.sweep import sweep
from infra import storage
from infra.errors import UserError
from infra.progress import console
from infra.tpu.config import check_form
from infra.tracking.registry import CHAMPION

POOL = "tessera"
_DECLARED = "TESSERA_DECLARED"
"""The job variable in which a deployment records what the command last asked for."""
_ON_DEMAND: tuple[Flow[..., Any], ...] = (
    pipeline,
    sweep,
    evaluation,
    comparison,
    batch,
    latents,
    embed,
    housekeeping,
)
_SKIP_WHILE_RUNNING = ConcurrencyLimitConfig(
    limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
)


def declare(
    nightly: Sequence[str], cron: str, timezone: str, tpu_project: str | None, pool: str = POOL
) -> list[RunnerDeployment]:
    """Return the deployments that these options ask for.

    This talks to no server, so that a mistake shows before one is started.
    """

    def deployment(flow: Flow[..., Any], name: str = "default", **options: Any) -> RunnerDeployment:
        options.setdefault("description", (flow.description or "").partition("\n")[0])
        options.setdefault("parameters", {})
        asked = {
            "pool": pool,
            "folder": storage.absolute("."),
            "parameters": options["parameters"],
            "schedules": [_cron(each) for each in options.get("schedules", ())],
        }
        # A worker runs it in a temporary folder, which would take any output with it.
        variables = {storage.START_VARIABLE: asked["folder"], _DECLARED: json.dumps(asked)}
        # By module, since a file's path would tie it to this machine and folder.
        return RunnerDeployment.from_flow(
            flow,
            name,
            version=flow.version,  # Or Prefect takes the commit of whatever folder we are in.
            work_pool_name=pool,
            entrypoint_type=EntrypointType.MODULE_PATH,
            job_variables={"env": variables},
            **options,
        )

    declared = [deployment(flow) for flow in _ON_DEMAND]
    runs = [(config, load_config(config)) for config in nightly]
    for name, parameters in _retrainings(runs):
        description = (
            f"Retrain {name}, if its data have changed. It starts from its champion, unless its "
            "config or its recipe names another model in dalle.init."
        )
        options = {"parameters": parameters, "description": description, **_every(cron, timezone)}
        declared.append(deployment(pipeline, f"nightly-{name}", **options))
    for config, run in runs:
        if run.housekeeping.keep_versions:
            options = _every(run.housekeeping.cron, timezone)
            options["parameters"] = {"config": _place_of(config), "remove": True}
            options["description"] = f"Delete the old versions of {run.name}, as its config says."
            declared.append(deployment(housekeeping, f"nightly-{run.name}", **options))
    check_form("project", tpu_project)
    reapers = {"default": tpu_project} if tpu_project else {}
    for _, run in runs:  # Any that rents TPUs may leave a slice behind.
        tpu = run.compute.tpu
        if run.compute.target == "tpu" and tpu.rent and tpu.project and tpu.project != tpu_project:
            reapers[f"project-{tpu.project}"] = tpu.project
    for name, project in reapers.items():
        hourly = _every("0 * * * *", timezone)
        declared.append(deployment(reaper, name, parameters={"project": project}, **hourly))
    return declared


def register(
    declared: Sequence[RunnerDeployment], pool: str = POOL, notify: Sequence[str] = ()
) -> list[str]:
    """Create or update the deployments on the current server, and return their names."""
    with get_client(sync_client=True) as client:
        for block in notify:
            subscribe(client, block, [flow.name for flow in (*_ON_DEMAND, reaper)])
        _create_pool(client, pool)
        upgrade_automations(client)
        for each in declared:
            try:
                existing = client.read_deployment_by_name(each.full_name)
            except ObjectNotFound:
                each.apply()
            else:
                _update(client, existing, each)
    return [each.full_name for each in declared]


def _create_pool(client: SyncPrefectClient, pool: str) -> None:
    """Create a work pool for processes, unless there is a pool of that name."""
    with contextlib.suppress(ObjectNotFound):
        client.read_work_pool(pool)
        return
    # Prefect's own command would fetch the template from the web.
    template = ProcessWorker.get_default_base_job_template()
    try:
        client.create_work_pool(
            WorkPoolCreate(name=pool, type="process", base_job_template=template)
        )
    except (ObjectUnsupported, PrefectHTTPStatusError) as error:
        cause: Any = getattr(error, "http_exc", error)
        response = cause.response
        if response.status_code != HTTPStatus.FORBIDDEN:
            raise
        raise UserError(
            f"The server refuses to create the process pool {pool} (403: {response.text}). Prefect "
            "Cloud's free plan has only managed pools, which cannot run on your machines. Use a "
            "plan and role that allow hybrid pools, or unset PREFECT_API_URL and run `tessera up`."
        ) from None


def _update(client: SyncPrefectClient, existing: DeploymentResponse, new: RunnerDeployment) -> None:
    """Write the code's own fields, and what the command asks for that it did not ask for before.

    All else may have been set by a person. `RunnerDeployment.apply` would reset it.
    """
    env = existing.job_variables.get("env") or {}
    record = new.job_variables["env"][_DECLARED]
    asked = json.loads(record)
    folder = env.get(storage.START_VARIABLE)
    if env.get(_DECLARED):
        before = json.loads(env[_DECLARED])
    else:  # The oldest deployments have no record, so any difference may be a person's.
        before = asked | {"pool": POOL, "folder": folder}
    if folder in (None, before["folder"]):
        env[storage.START_VARIABLE] = asked["folder"]
    changed = {
        name: value
        for name, value in asked["parameters"].items()
        if before["parameters"].get(name) != value
    }
    parameters = existing.parameters | changed
    update = DeploymentUpdate(
        version=new.version,
        entrypoint=new.entrypoint,
        parameter_openapi_schema=new._parameter_openapi_schema.model_dump(exclude_unset=True),
        job_variables=existing.job_variables | {"env": env | {_DECLARED: record}},
    )
    if changed:
        update.parameters = parameters
    if asked["pool"] not in (before["pool"], existing.work_pool_name):
        update.work_pool_name = asked["pool"]
    keeps_schedule = not _update_schedule(client, existing, before["schedules"], asked["schedules"])
    client.update_deployment(existing.id, update)
    if keeps_schedule:
        console.print(f"{new.full_name} keeps its schedule, which differs from the command's.")
    if parameters != parameters | asked["parameters"]:
        console.print(f"{new.full_name} keeps its parameters, which differ from the command's.")


def _update_schedule(
    client: SyncPrefectClient, existing: DeploymentResponse, before: list[Any], asked: list[Any]
) -> bool:
    """Apply a schedule that the command newly asks for, and return whether it is now in place.

    `before` and `asked` each hold one cron schedule, or none for a deployment that has none.
    """
    if not asked or asked[0] in [_cron(each.schedule) for each in existing.schedules]:
        return True
    if asked == before:  # A person has edited or deleted it since.
        return False
    schedule: Any = CronSchedule(**asked[0])
    ours = [each for each in existing.schedules if _cron(each.schedule) in before]
    if ours:  # In place, so that one which was switched off stays so.
        client.update_deployment_schedule(existing.id, ours[0].id, schedule=schedule)
    else:
        client.create_deployment_schedules(existing.id, [(schedule, True)])
    return True


def _cron(schedule: Any) -> Mapping[str, str]:
    """Return a schedule's cron line and time zone, or nothing if it is of another kind."""
    is_cron = isinstance(schedule, CronSchedule)
    return schedule.model_dump(include={"cron", "timezone"}) if is_cron else {}


def _retrainings(runs: Sequence[tuple[str, RunConfig]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and the flow's parameters for each nightly config, after checking it."""
    names = set()
    for config, run in runs:
        if run.name in names:
            raise UserError(f"Two nightly configs have the name {run.name}. Give each its own.")
        names.add(run.name)
        if not run.data.source:
            raise UserError(f"{config} has no data.source, which a scheduled run needs.")
        overrides = [] if run.dalle.init else [f"dalle.init={CHAMPION}"]
        yield run.name, {"config": _place_of(config), "overrides": overrides}


def _place_of(config: str) -> str:
    return config if config in recipes() else storage.absolute(config)


def _every(cron: str, timezone: str) -> dict[str, Any]:
    """Return the options of a deployment that runs on this schedule, one run at a time."""
    try:
        zoneinfo.ZoneInfo(timezone)
    except (KeyError, ValueError):
        raise UserError(f"There is no time zone {timezone!r}. Write it as Europe/Paris.") from None
    try:
        schedule = CronSchedule(cron=cron, timezone=timezone)
    except ValueError:
        raise UserError(f"{cron!r} is not a cron line. Two at night is '0 2 * * *'.") from None
    return {"schedules": [schedule], "concurrency_limit": _SKIP_WHILE_RUNNING}
