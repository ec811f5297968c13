"""The commands for running unattended, and for looking after the storage."""

import contextlib
import os
import signal
from typing import Annotated

import typer

from flows.cli.common import JsonFlag, print_json, program

app = typer.Typer()

Nightly = Annotated[
    list[str] | None,
    typer.Option(metavar="CONFIG", help="Retrain this config on a schedule. May be repeated."),
]
Cron = Annotated[str, typer.Option(help="When to retrain.")]
Timezone = Annotated[str, typer.Option(help="Of that schedule, such as Europe/Paris.")]
TpuProject = Annotated[
    str | None, typer.Option(metavar="ID", help="Reap this project's stale TPU slices every hour.")
]
Notify = Annotated[
    list[str] | None,
    typer.Option(
        metavar="TYPE/NAME",
        help="Tell this Prefect notification block of failures and of new versions.",
    ),
]
Port = Annotated[int, typer.Option(min=1, max=65535, help="On this machine alone.")]
Storage = Annotated[str, typer.Argument(help="By default, the one in TESSERA_HOME.")]
_NIGHTLY = "0 2 * * *"


@app.command()
def up(
    nightly: Nightly = None,
    cron: Cron = _NIGHTLY,
    timezone: Timezone = "UTC",
    tpu_project: TpuProject = None,
    notify: Notify = None,
    prefect_port: Port = 4200,
    mlflow_port: Port = 5000,
) -> None:
    """Run Prefect's server, a worker and MLflow's server, with the deployments, until Ctrl-C."""
    from flows.deploy.deployments import POOL, declare, register
    from flows.deploy.supervision import running_worker, supervise
    from infra.services import secret
    from infra.services.long_running_servers import running_services

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` has it ignored.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    declared = declare(nightly or [], cron, timezone, tpu_project)
    with (
        contextlib.suppress(KeyboardInterrupt),
        running_services(prefect_port, mlflow_port) as services,
        contextlib.ExitStack() as stack,
    ):
        names = register(declared, notify=notify or [])
        stack.enter_context(running_worker(services, POOL))
        print(
            f"Prefect:     {services.prefect_link}\n"
            f"MLflow:      {services.mlflow_link}\n"
            f"Deployments: {', '.join(names)}\n"
            f"Password:    in {secret.whereabouts()}, for the user {secret.USER}. "
            "The links log you in.\n"
            "Ctrl-C stops it all.",
            flush=True,
        )
        supervise(services)


@app.command()
def gc(
    storage: Storage = "",
    keep_days: Annotated[float, typer.Option(min=0, help="Also keep what is newer than this.")] = 7,
    remove: Annotated[bool, typer.Option("--remove", help="Remove it, too.")] = False,
    keep_versions: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Also delete each model's versions but for the newest N, those with an alias, "
            "and the one that a rollback would return to.",
        ),
    ] = None,
    model: Annotated[str, typer.Option(metavar="NAME", help="Only this model's versions.")] = "",
    as_json: JsonFlag = False,
) -> None:
    """Show what in storage no registered version and no live run needs."""
    from flows.config import RunConfig
    from tasks.maintenance.garbage import collect
    from tasks.maintenance.retention import retention_for
    from tasks.maintenance.summary import summary

    retention = retention_for(keep_versions, model)
    result = collect(RunConfig(storage=storage).root, keep_days, remove, retention)
    if as_json:
        print_json(result)
        return
    print(*summary(result), sep="\n")
    if (result["garbage"] or result["versions"] or result["mlflow_models"]) and not remove:
        print("Add --remove to do so.")


@app.command()
def verify(
    storage: Storage = "",
    repair: Annotated[bool, typer.Option("--repair", help="Mend what is damaged, too.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check every stored and registered file against its checksum. Exits 1 if damage remains."""
    from flows.config import RunConfig
    from tasks.maintenance import verification
    from tasks.maintenance.summary import verification_summary

    result = verification.verify(RunConfig(storage=storage).root, repair)
    if as_json:
        print_json(result)
    else:
        print(*verification_summary(result, repair), sep="\n")
    if not result["intact"]:
        raise typer.Exit(1)


@app.command()
def deploy(
    nightly: Nightly = None,
    cron: Cron = _NIGHTLY,
    timezone: Timezone = "UTC",
    tpu_project: TpuProject = None,
    notify: Notify = None,
    pool: Annotated[str, typer.Option(help="The work pool, made if it is new.")] = "tessera",
    as_json: JsonFlag = False,
) -> None:
    """Register the deployments on the server at PREFECT_API_URL, or that of `tessera up`."""
    from infra.errors import UserError
    from infra.services.addresses import running
    from infra.services.embedded import prefect_api

    is_theirs = bool(os.environ.get("PREFECT_API_URL"))
    if not is_theirs and not running():
        raise UserError(
            "There is no server to deploy to. Set PREFECT_API_URL, or run `tessera up`."
        )
    with prefect_api():
        from flows.deploy.deployments import declare, register

        declared = declare(nightly or [], cron, timezone, tpu_project, pool)
        names = register(declared, pool, notify or [])
    if as_json:
        print_json({"deployments": names, "pool": pool})
        return
    print(f"Deployed {', '.join(names)}.")
    if is_theirs:
        print(f"Runs need a worker: {program('prefect')} worker start --pool {pool}")
