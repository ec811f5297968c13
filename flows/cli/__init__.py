"""The `tessera` command. Commands import their work when they run, so `--help` is instant."""

import sys

import typer

from flows.cli import data
from infra import telemetry
from infra.errors import UserError

app = typer.Typer(
    help="Turn captioned images into a registered text-to-image model.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.add_typer(data.app)


def main() -> None:
    telemetry.switch_off()
    try:
        app()
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
