"""What every command shares. Like all of `flows.cli`, it imports nothing slow at the top."""

import json
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="models:/NAME@champion, models:/NAME/3, a bundle or a checkpoint."
    ),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change one setting. May be repeated."),
]
SheetOption = Annotated[str, typer.Option(metavar="DIR", help="For the sheet of samples.")]


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, allow_nan=False))


def program(name: str) -> str:
    """Return how to call one of this environment's programs, whether or not it is activated."""
    path = Path(sys.executable).with_name(name)
    if not path.exists() or shutil.which(name) == str(path):
        return name
    if Path.cwd() in path.parents:
        path = path.relative_to(Path.cwd())
    return shlex.quote(str(path))
