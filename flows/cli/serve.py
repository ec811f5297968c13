"""The command that puts a model into production."""

import contextlib
import signal
from typing import Annotated

import typer

from flows.cli.common import ModelArgument
from models.request import BATCH_SIZE

app = typer.Typer()


@app.command()
def serve(
    model: ModelArgument,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
    batch_size: Annotated[int, typer.Option(min=1, help="Images drawn at once.")] = BATCH_SIZE,
    queue_size: Annotated[
        int, typer.Option(min=1, help="Requests held at once. Any more get status 429.")
    ] = 64,
    wait: Annotated[
        bool, typer.Option("--wait", help="Start even if the model cannot be loaded yet.")
    ] = False,
) -> None:
    """Serve a model to OpenAI's and MLflow's clients. An alias is followed as it moves."""
    from tasks.inference.serving import server

    # Being told to stop is how a server ends, so both signals give exit status 0.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        server.serve(model, host, port, device, batch_size, queue_size, wait)
