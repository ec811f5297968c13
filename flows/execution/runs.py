"""How a flow's run appears in Prefect: its name and tags, its form's text, and how it ends."""

import contextlib
import contextvars
import dataclasses
import functools
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import prefect
from prefect.context import FlowRunContext
from prefect.exceptions import CancelledRun
from prefect.utilities.collections import visit_collection
from prefect.utilities.urls import url_for

from flows.execution import run_names, stopping
from infra.services.embedded import prefect_api_for_python
from infra.tracking import registry, without_password
from tasks.reporting import clear_artifacts, flow_run_id, log
from tasks.reporting.states import EXPLAINED, Shutdown, state_for

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Title:
    """What a run is called, such as "birds v3 promoted". Its parts are its tags."""

    model: str = ""
    version: int | None = None
    activity: str = ""
    """What the run does, unless that is to train the model."""
    outcome: str = ""

    @property
    def tags(self) -> list[str]:
        version = f"v{self.version}" if self.version else ""
        return list(filter(None, [self.model, version, self.activity, self.outcome]))

    @property
    def is_final(self) -> bool:
        """Whether it says what became of a version, which a rerun without changes does not."""
        return bool(self.version) and self.outcome not in ("", "unchanged")

    def __str__(self) -> str:
        return " ".join(self.tags)

    def ended_by(self, error: BaseException) -> "Title":
        outcome = "failed" if isinstance(error, Exception) else "stopped"
        if isinstance(stopping.cause(error), Shutdown):
            outcome = "crashed"
        return dataclasses.replace(self, outcome=outcome)


_title = contextvars.ContextVar("title", default=Title())  # noqa: B039 (It is frozen.)


class GuardedFlow(prefect.Flow[Parameters, Result]):
    """A flow that finds or starts a server with a password when a program calls it."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        is_subflow = FlowRunContext.get() is not None
        with contextlib.nullcontext() if is_subflow else prefect_api_for_python():
            try:
                return super().__call__(*arguments, **options)
            except CancelledRun:
                raise KeyboardInterrupt from None

    def with_options(self, **options: Any) -> prefect.Flow[Parameters, Result]:
        changed = super().with_options(**options)
        changed.__class__ = type(self)  # Prefect makes its copy a plain flow.
        return changed


def flow(
    name: str, activity: str = ""
) -> Callable[[Callable[Parameters, Result]], prefect.Flow[Parameters, Result]]:
    """Decorate a flow, so that its runs have a `Title` and a user's mistake has no traceback."""

    def decorate(function: Callable[Parameters, Result]) -> prefect.Flow[Parameters, Result]:
        @functools.wraps(function)
        def run(*arguments: Parameters.args, **options: Parameters.kwargs) -> Any:
            try:
                with stopping.obeying_the_page(), _titled(activity):
                    return function(*_trimmed(arguments), **_trimmed(options))
            except (*EXPLAINED, KeyboardInterrupt) as error:
                if not flow_run_id():
                    raise
                state = state_for(error)
                if state.is_failed():
                    log(str(state.message), logging.ERROR)
                else:  # Prefect would raise it inside its event loop, so `GuardedFlow` does so.
                    state.data = None
                return state

        _flow_names.add(name)
        return GuardedFlow(run, name=name, persist_result=False)

    return decorate


@contextlib.contextmanager
def _titled(activity: str) -> Iterator[None]:
    """Begin an attempt at a run with a clean page, and put its outcome in its title at the end."""
    before = _title.set(Title(activity=activity))
    try:
        stopping.claim()
        clear_artifacts()
        _show(title())
        yield
        if not title().outcome:
            name_run(outcome="done")
    except BaseException as error:
        with contextlib.suppress(Exception):  # Trouble with Prefect must not hide it.
            _show(title().ended_by(error))
        raise
    finally:
        _title.reset(before)


def title() -> Title:
    """Return the running flow's title."""
    return _title.get()


def name_run(**parts: Any) -> None:
    """Change some parts of the running flow's title."""
    _title.set(dataclasses.replace(title(), **parts))
    _show(title())


def name_run_after(model: str, **parts: Any) -> None:
    """Name the run after `model`, which is a registry URI, a path or a URL."""
    last_part = model.rstrip("/").rpartition("/")[2]
    name, number = registry.name_and_number(model) or (last_part, None)
    name_run(model=name, version=number, **parts)


def page() -> str | None:
    """Return the address of the running flow's page."""
    context = FlowRunContext.get()
    url = context and context.flow_run and url_for(context.flow_run)
    return without_password(url) if url else None


def _show(title: Title) -> None:
    """Give the run in Prefect this title. A name or a tag that a person gave it stays."""
    context = FlowRunContext.get()
    if not context or not context.flow_run or not title.tags:
        return
    run = context.client.read_flow_run(context.flow_run.id)
    # The events and the notifications that follow take the name from the context.
    context.flow_run.name = run_names.show(context.client, run, title.tags)


def _trimmed(parameters: Any) -> Any:
    """Strip the line ends that come with pasting, and also the spaces in a form's fields."""
    context = FlowRunContext.get()
    is_from_form = context and context.flow_run and context.flow_run.deployment_id
    blank = " \r\n" if is_from_form else "\r\n"

    def trim(value: Any) -> Any:
        return value.strip(blank) if isinstance(value, str) else value

    return visit_collection(parameters, trim, return_data=True)


def _without_the_message(record: logging.LogRecord) -> bool:
    """Keep Prefect from logging again an error that the flow has explained.

    Its last line would repeat the message, quoted and escaped. In a worker, its engine would then
    log it once more, with a traceback.
    """
    if record.exc_info and isinstance(record.exc_info[1], EXPLAINED):
        return not str(record.msg).startswith("Engine execution exited")
    if getattr(record, "flow_name", None) in _flow_names:
        record.msg = re.sub(r"(?s)\A(Finished in state \w+)\(.*", r"\1.", str(record.msg))
    return True


_flow_names: set[str] = set()
logging.getLogger("prefect.flow_runs").addFilter(_without_the_message)
