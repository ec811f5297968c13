"""Running a worker so that no run is left in a state that is not true.

Prefect's worker kills its runs when it is stopped, and nothing in Prefect ends a run whose machine
has lost power. Such a run would keep its deployment's only slot, and so block every later night.
"""

import contextlib
import datetime
import signal
import subprocess
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import psutil
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.states import Cancelled, Crashed, Scheduled

from flows.execution.run_names import show_outcome
from flows.execution.stopping import PROCESS_LABEL, STATE_LABEL
from infra import tracking
from infra.progress import console
from infra.runtime import liveness
from infra.services.long_running_servers import WatchedProcesses

_WORKER_PREFIX = "tessera-"
_UNDER_WAY = [StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]
_LOST = (
    "Its process was killed, or its machine lost power. A retry, or another run with the same "
    "settings and data, goes on from the last checkpoint."
)
# A job has two minutes to save, and a rented slice must then be deleted.
_SECONDS_TO_STOP_RUNS = 180
_SECONDS_BETWEEN_ROUNDS = 3
_PAGE_SIZE = 200


@contextlib.contextmanager
def running_worker(processes: WatchedProcesses, pool: str, *options: str) -> Iterator[None]:
    """Run a worker for this block. When the block ends, its runs save and are marked as crashed.

    `options` are those of `prefect worker start`.
    """
    end_lost_runs()  # Before a run that is due could find its slot taken.
    try:
        with (
            liveness.living_token() as token,
            processes.worker(pool, _WORKER_PREFIX + token, *options) as worker,
        ):
            try:
                yield
            finally:
                console.print("Stopping", style="dim")
                _stop_runs(worker)
    finally:
        with contextlib.suppress(Exception):  # If a server has ended, the next start sees to it.
            end_lost_runs()


def supervise(processes: WatchedProcesses) -> NoReturn:
    """Keep the runs' states true, until a service ends or this process is interrupted."""
    trouble = ""
    with get_client(sync_client=True) as client:
        while True:
            processes.check()
            try:
                end_lost_runs()
                _resume_expired_pauses(client)
                trouble = ""
            except Exception as error:  # A database that is away must not stop the training.
                if str(error) != trouble:
                    console.print(f"Runs cannot be checked for now. {error}", style="yellow")
                trouble = str(error)
            time.sleep(_SECONDS_BETWEEN_ROUNDS)


def end_lost_runs() -> None:
    """End the runs, in Prefect and in MLflow, of this home's processes that have died."""
    dead = liveness.dead_tokens()
    if not dead:
        return
    with get_client(sync_client=True) as client:
        for run in _runs_in(client, _UNDER_WAY):
            if _owner(run) in dead:
                _end_lost_run(client, run)
    tracking.end_lost_runs(dead)
    liveness.forget(dead)


def _owner(run: FlowRun) -> str:
    """Return the token of the process that runs this attempt, or else of the worker starting it."""
    has_begun = run.labels.get(STATE_LABEL) == str(run.state_id)
    if PROCESS_LABEL in run.labels and (has_begun or run.state_type == StateType.CANCELLING):
        return str(run.labels[PROCESS_LABEL])
    return str(run.labels.get("prefect.worker.name", "")).removeprefix(_WORKER_PREFIX)


def _end_lost_run(client: SyncPrefectClient, run: FlowRun) -> None:
    was_cancelled = run.state_type == StateType.CANCELLING
    ending = Cancelled if was_cancelled else Crashed
    name = show_outcome(client, run, "stopped" if was_cancelled else "crashed")
    tasks = client.read_task_runs(
        flow_run_filter=FlowRunFilter.model_validate({"id": {"any_": [run.id]}}),
        task_run_filter=TaskRunFilter.model_validate(_state_filter(_UNDER_WAY)),
    )
    for task in tasks:
        client.set_task_run_state(task.id, ending(), force=True)
    client.set_flow_run_state(run.id, ending(message=_LOST))  # This frees its slot.
    console.print(f"Ended a run whose process is gone: {name}", style="yellow")


def _resume_expired_pauses(client: SyncPrefectClient) -> None:
    """Resume a suspended run when its time is up, as the dialog that paused it has promised."""
    now = datetime.datetime.now(datetime.UTC)
    for run in _runs_in(client, [StateType.PAUSED]):
        assert run.state is not None
        pause = run.state.state_details
        has_expired = pause.pause_timeout and pause.pause_timeout < now
        if has_expired and PROCESS_LABEL in run.labels:  # A server may have others' flows too.
            # By force, since Prefect's own rule is to fail it.
            client.set_flow_run_state(run.id, Scheduled(name="Resuming"), force=True)


def _runs_in(client: SyncPrefectClient, states: list[StateType]) -> list[FlowRun]:
    wanted = FlowRunFilter.model_validate(_state_filter(states))
    runs: list[FlowRun] = []
    while True:
        page = client.read_flow_runs(flow_run_filter=wanted, limit=_PAGE_SIZE, offset=len(runs))
        runs += page
        if len(page) < _PAGE_SIZE:
            return runs


def _state_filter(states: list[StateType]) -> dict[str, Any]:
    return {"state": {"type": {"any_": states}}}


def _stop_runs(worker: subprocess.Popen[bytes]) -> None:
    """Interrupt each run of the worker, with any that it starts meanwhile, and wait for them."""
    deadline = time.monotonic() + _SECONDS_TO_STOP_RUNS
    interrupted: set[psutil.Process] = set()
    while worker.poll() is None and time.monotonic() < deadline:
        runs = set(psutil.Process(worker.pid).children())
        if not runs:
            return
        if not interrupted:
            console.print("Waiting for the runs to save. Ctrl-C again does not wait.", style="dim")
        for run in runs - interrupted:
            with contextlib.suppress(psutil.NoSuchProcess):
                run.send_signal(signal.SIGINT)
        interrupted |= runs
        time.sleep(0.2)
