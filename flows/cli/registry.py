"""Commands that look at registered models and hand them on."""

from pathlib import Path
from typing import Annotated

import typer

from flows.cli.common import JsonFlag, ModelArgument, print_json

app = typer.Typer()
models = typer.Typer(help="List and export registered models.", no_args_is_help=True)
app.add_typer(models, name="models")


@models.command("list")
def list_models(as_json: JsonFlag = False) -> None:
    """Show every version in the registry, with its aliases."""
    from infra import registry

    found = {version.uri: aliases for version, aliases in registry.versions().items()}
    if as_json:
        print_json({"models": [{"model": uri, "aliases": each} for uri, each in found.items()]})
        return
    for uri, aliases in found.items():
        print(uri, *(f"@{alias}" for alias in aliases))


@models.command()
def export(
    model: ModelArgument,
    dest: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    as_json: JsonFlag = False,
) -> None:
    """Write a model's bundle and card as a folder that is ready for the Hugging Face Hub."""
    from tasks.serving.export import export_model

    uri = export_model(model, dest)
    if as_json:
        print_json({"model": uri, "out": str(dest)})
    else:
        print(f"Wrote {uri} to {dest}. Add its licence and data to {dest / 'README.md'}.")


@app.command()
def playground(
    model: ModelArgument,
    port: Annotated[int, typer.Option(min=1, max=65535, help="On this machine alone.")] = 7860,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or xla.")] = "auto",
) -> None:
    """Try a model in the browser, until Ctrl-C."""
    from infra.errors import missing_extra

    try:
        import gradio  # noqa: F401
    except ImportError as error:
        raise missing_extra("the playground", "ui") from error
    from tasks.generation.playground import serve

    serve(model, port, device)
