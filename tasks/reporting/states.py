"""The Prefect state for a run that a mistake or a stop has ended, in place of a traceback."""

import re

from prefect.exceptions import Pause, TerminationSignal
from prefect.states import Cancelled, Crashed, Failed, State

from infra.errors import InterruptedRunError, UserError
from models.config import ModelError

EXPLAINED = (UserError, ModelError, InterruptedRunError)
"""Errors whose message says all that a user needs."""
STOPS = (KeyboardInterrupt, TerminationSignal)

_OVERRIDES = re.compile(r"--set (\S+(?: --set \S+)*)")
# A command in backticks or on a line of its own is for a terminal, wherever it is read.
_COMMAND_OR_FLAG = re.compile(
    r"`[^`]*`|\b(?:gcloud|tessera) [a-z].*|(?:Add|Pass) --(?P<missing>[a-z]+) [A-Z]+"
    r"|(?<!\S)--(?P<flag>[a-z][a-z-]*)"
)


class Shutdown(KeyboardInterrupt):
    """The worker that started a run is stopping, or has gone. Nobody asked that run to end."""


def state_for(error: BaseException) -> State:
    """Return a state that carries the error, which Prefect raises in whoever called the flow."""
    notes = getattr(error, "__notes__", [])
    if isinstance(error, Shutdown):
        return Crashed(message=" ".join(["Its worker was shut down.", *notes]), data=error)
    if isinstance(error, (*STOPS, Pause)):
        return Cancelled(message=" ".join(notes) or "Stopped.", data=error)
    return Failed(message=in_form_terms(str(error)), data=error)


def in_form_terms(message: str) -> str:
    """Reword a message for Prefect's UI, whose form has fields in place of the command's flags."""

    def overrides(match: re.Match[str]) -> str:
        settings = match[1].split(" --set ")
        noun = "overrides" if len(settings) > 1 else "override"
        return f"the {noun} {', '.join(settings)}"

    def field(match: re.Match[str]) -> str:
        if match["missing"]:
            return f'Fill in "{match["missing"]}"'
        return f'"{match["flag"].replace("-", "_")}"' if match["flag"] else match[0]

    return _COMMAND_OR_FLAG.sub(field, _OVERRIDES.sub(overrides, message))
