"""What every command shares. Like all of `flows.cli`, it imports nothing slow at the top."""

import json
from typing import Annotated, Any

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change one setting. May be repeated."),
]


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, allow_nan=False))
