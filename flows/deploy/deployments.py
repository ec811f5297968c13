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
from flows.config import load_config, recipes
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
    """This talks to no server, so that a mistake shows before one is started."""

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
    for name, parameters in _retrainings(nightly):
        description = f"Retrain {name} from its champion, if its data have changed."
        options = {"parameters": parameters, "description": description, **_every(cron, timezone)}
        declared.append(deployment(pipeline, f"nightly-{name}", **options))
    check_form("project", tpu_project)
    reapers = {"default": tpu_project} if tpu_project else {}
    for project in sorted(_renting_projects(nightly) - {tpu_project}):
        reapers[f"project-{project}"] = project
    for name, project in reapers.items():
        hourly = _every("0 * * * *", timezone)
        declared.append(deployment(reaper, name, parameters={"project": project}, **hourly))
    return declared


def register(
    declared: Sequence[RunnerDeployment], pool: str = POOL, notify: Sequence[str] = ()
) -> list[str]:
    """Create or update them on the current server, and return their names."""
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
    # The first release kept no record, so any difference may be a person's.
    before = json.loads(env.get(_DECLARED) or "null") or asked | {"pool": POOL, "folder": folder}
    if folder in (None, before["folder"]):
        env[storage.START_VARIABLE] = asked["folder"]
    changed = {k: v for k, v in asked["parameters"].items() if before["parameters"].get(k) != v}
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
    schedules = [_cron(each.schedule) for each in existing.schedules]
    if asked["schedules"] != before["schedules"] and asked["schedules"][0] not in schedules:
        schedules.append(wanted := asked["schedules"][0])
        ours = [each for each in existing.schedules if _cron(each.schedule) in before["schedules"]]
        if ours:  # In place, so that one which was switched off stays so.
            client.update_deployment_schedule(
                existing.id, ours[0].id, schedule=CronSchedule(**wanted)
            )
        else:
            added: list[Any] = [(CronSchedule(**wanted), True)]
            client.create_deployment_schedules(existing.id, added)
    client.update_deployment(existing.id, update)
    if any(each not in schedules for each in asked["schedules"]):
        console.print(f"{new.full_name} keeps its schedule, which differs from the command's.")
    if parameters != parameters | asked["parameters"]:
        console.print(f"{new.full_name} keeps its parameters, which differ from the command's.")


def _cron(schedule: Any) -> Mapping[str, str]:
    """Empty for a schedule of another kind."""
    is_cron = isinstance(schedule, CronSchedule)
    return schedule.model_dump(include={"cron", "timezone"}) if is_cron else {}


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


def _renting_projects(configs: Sequence[str]) -> set[str]:
    """Return the projects in which these runs rent TPUs, and so may leave a slice behind."""
    computes = [load_config(config).compute for config in configs]
    renting = [each.tpu for each in computes if each.target == "tpu" and each.tpu.rent]
    return {each.project for each in renting if each.project}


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
