"""Keeping a run that a worker has started in step with its page.

Prefect suspends a flow only between tasks, and one of ours may train for days. It does not stop a
flow at all that is cancelled while suspended, or deleted, or left behind by its worker. So a thread
watches for those and interrupts the flow, whose job then saves and ends as it does after Ctrl-C.
"""

import contextlib
import contextvars
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound, Pause, TerminationSignal
from prefect.settings import temporary_settings
from prefect.states import Crashed, State, Suspended

from infra.runtime import liveness
from tasks.reporting import flow_client, log, say
from tasks.reporting.states import Shutdown, state_for

PROCESS_LABEL = "tessera.process"
"""The flow run's label that holds the token of the process which runs it."""
STATE_LABEL = "tessera.state"
"""The ID of the state in which that process began. A retry or a resumption has another."""
_SECONDS_BETWEEN_LOOKS = 2


def claim() -> None:
    """Mark the flow's run as this process's, and wait until any earlier attempt has stopped."""
    run = _flow_run()
    if not run:
        return
    token = liveness.own_token()
    earlier = str(run.labels.get(PROCESS_LABEL, token))
    labels = {PROCESS_LABEL: token, STATE_LABEL: str(run.state_id)}
    flow_client().update_flow_run_labels(run.id, labels)
    if earlier != token and liveness.is_alive(earlier):
        say("Waiting for the last attempt, which is still saving.")
        while liveness.is_alive(earlier):
            time.sleep(0.5)


class _Interrupter:
    """Raises one exception in the flow, however many reasons to stop it arrive.

    A second one would cut the saving short.
    """

    def __init__(self, run: FlowRun) -> None:
        self._run = run
        self._worker = os.getppid()
        self._reason: BaseException | None = None
        self.raised: BaseException | None = None
        self.done = threading.Event()

    def handle(self, number: int, _: object) -> None:
        if self.raised or self.done.is_set():
            return
        by_signal = Shutdown() if number == signal.SIGINT else TerminationSignal(number)
        self.raised = self._reason or by_signal
        raise self.raised

    def watch(self) -> None:
        with (
            temporary_settings({"client.max_retries": 0}),  # The next look is the retry.
            get_client(sync_client=True) as client,
        ):
            while not self.done.wait(_SECONDS_BETWEEN_LOOKS):
                self._reason = self._reason_to_stop(client)
                if self._reason and not self.done.is_set():  # It may have ended during the look.
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
                    return

    def _reason_to_stop(self, client: Any) -> BaseException | None:
        if os.getppid() != self._worker:
            _discard_output()
            return Shutdown()
        try:
            state = client.read_flow_run(self._run.id).state
        except ObjectNotFound:
            return KeyboardInterrupt()
        except Exception:  # Training matters more than a server that is away.
            return None
        if state.id == self._run.state_id:
            return None
        # The worker soon kills a run that is cancelling. Any other can take its time to save.
        return TerminationSignal(signal.SIGTERM) if state.is_cancelling() else KeyboardInterrupt()


_interrupter = contextvars.ContextVar[_Interrupter | None]("interrupter", default=None)


@contextlib.contextmanager
def obeying_the_page() -> Iterator[None]:
    """Stop the block if its run is to stop, and end that run in the right state.

    This applies to a deployment's run and its subflows. Other runs have no controls on their pages.
    """
    run = _flow_run()
    is_controlled = run and (run.deployment_id or _interrupter.get())
    if not run or not is_controlled or threading.current_thread() is not threading.main_thread():
        yield
        return
    with contextlib.ExitStack() as stack:
        interrupter = _interrupter.get() or stack.enter_context(_watching(run))
        # In a subflow too, since Prefect puts its own handler back for each.
        signals = (signal.SIGINT, signal.SIGTERM)
        handlers = {each: signal.signal(each, interrupter.handle) for each in signals}
        try:
            yield
        except (KeyboardInterrupt, TerminationSignal, Pause) as error:
            interrupter.raised = cause(error)
            _end(run, interrupter.raised)
        finally:
            if not interrupter.raised:
                for number, handler in handlers.items():
                    signal.signal(number, handler)


def cause(error: BaseException) -> BaseException:
    """Return what stopped the flow. After a task or a subflow, `Pause` is raised in its place."""
    interrupter = _interrupter.get()
    return (interrupter and interrupter.raised) or error


def _flow_run() -> FlowRun | None:
    context = FlowRunContext.get()
    return context.flow_run if context else None


@contextlib.contextmanager
def _watching(run: FlowRun) -> Iterator[_Interrupter]:
    interrupter = _Interrupter(run)
    before = _interrupter.set(interrupter)
    settings = contextvars.copy_context()
    threading.Thread(target=settings.run, args=[interrupter.watch], daemon=True).start()
    try:
        yield interrupter
    finally:
        interrupter.done.set()
        _interrupter.reset(before)


def _end(run: FlowRun, stop: BaseException) -> NoReturn:
    """Give a run that has stopped its last state, unless a person has given it one."""
    ending = state_for(stop).model_copy(update={"data": None})
    try:
        state: State = flow_client().read_flow_run(run.id).state
        is_unasked = state.id == run.state_id
        if is_unasked and run.deployment_id and not ending.is_crashed():
            ending = Crashed(message=f"Its process was told to end. {ending.message}")
        if is_unasked or state.is_cancelling():
            flow_client().set_flow_run_state(run.id, ending)
            state = ending
    except ObjectNotFound:
        state = ending
    except Exception:
        raise stop from None  # Prefect tries once more, and so does the next `tessera up`.
    if state.is_crashed():
        log(str(state.message), logging.ERROR)
    if not state.is_final() and not state.is_paused():  # It has already been resumed.
        state = Suspended()
    # With this, Prefect's engine leaves quietly and proposes no state of its own.
    raise Pause(state=state)


def _discard_output() -> None:
    """Stop writing to the pipes of a worker that has gone, which would end this process at once."""
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
