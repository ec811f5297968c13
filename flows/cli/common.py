"""What every command shares. Like all of `flows.cli`, it imports nothing slow at the top."""

import functools
import json
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="models:/NAME@champion, models:/NAME/3, hf:NAME, a bundle or a checkpoint.",
    ),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change one setting. May be repeated."),
]
SheetOption = Annotated[str, typer.Option(metavar="DIR", help="For the sheet of samples.")]


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, allow_nan=False))


def check_destinations_of(app: typer.Typer) -> None:
    """Have every command check where it is to write before it starts.

    A parameter is a folder to write to if it is called `out` or `dest`, and a file if `sheet`.
    """
    for command in app.registered_commands:
        if command.callback:
            command.callback = _checking_first(command.callback)
    for group in app.registered_groups:
        if group.typer_instance:
            check_destinations_of(group.typer_instance)


def _checking_first(command: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(command)
    def run(**options: Any) -> Any:
        for name in ("out", "dest", "sheet"):
            if options.get(name):
                from infra.storage.destinations import check_destination

                check_destination(options[name], is_file=name == "sheet")
        return command(**options)

    return run


def program(name: str) -> str:
    """Return how to call one of this environment's programs, whether or not it is activated."""
    path = Path(sys.executable).with_name(name)
    if not path.exists() or shutil.which(name) == str(path):
        return name
    if Path.cwd() in path.parents:
        path = path.relative_to(Path.cwd())
    return shlex.quote(str(path))
