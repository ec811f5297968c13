"""The `tessera` command. Commands import their work when they run, so `--help` is instant."""

import signal
import sys

import typer

from flows.cli import (
    data,
    doctor,
    generate,
    plan,
    precompute,
    registry,
    serve,
    services,
    sweep,
    tpu,
    train,
)
from flows.cli.common import check_destinations_of
from infra.errors import InterruptedRunError, UserError, naming_a_bad_path, naming_a_full_disk
from infra.progress import without_control_codes
from infra.runtime import telemetry
from infra.runtime.memory import collect_garbage_seldom
from models.errors import ModelError

app = typer.Typer(
    help="Turn captioned images into a registered text-to-image model.",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for commands in (train, sweep, plan, doctor, generate, serve, data, precompute, registry, services):
    app.add_typer(commands.app)
app.add_typer(tpu.app, name="tpu")
check_destinations_of(app)


@app.callback()
def _before_any_command() -> None:
    """Configure Prefect, which reads its settings when a command first imports it."""
    from infra.services.embedded import configure

    configure()


def main() -> None:
    telemetry.switch_off()
    collect_garbage_seldom()
    # An exception, so that what was started is stopped and training saves a checkpoint.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with naming_a_bad_path(), naming_a_full_disk():
            app()
    except (UserError, ModelError, InterruptedRunError) as error:
        print(without_control_codes(f"Error: {error}"), file=sys.stderr)
        sys.exit(1 if isinstance(error, InterruptedRunError) else 2)
