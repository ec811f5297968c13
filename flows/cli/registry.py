"""Commands that look at registered models and hand them on."""

import contextlib
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from flows.cli.common import JsonFlag, ModelArgument, SetOption, SheetOption, print_json, program

app = typer.Typer()
models = typer.Typer(
    help="List, compare, promote, trace, evaluate, export and delete registered models.",
    no_args_is_help=True,
)
app.add_typer(models, name="models")


@models.command("list")
def list_models(
    name: Annotated[
        str | None, typer.Argument(help="Only this model's, with the reason for each decision.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show every version in the registry, with its aliases, date, decision and figures."""
    from flows.reporting.tables import versions_text
    from infra.errors import UserError
    from tasks.artifacts.versions import all_standings

    standings = all_standings()
    found = [each for each in standings if name in (None, each.version.name)]
    if name is not None and not found:
        names = ", ".join(dict.fromkeys(each.version.name for each in standings)) or "none yet"
        raise UserError(f"The registry has no model {name}. Its models are: {names}.")
    if as_json:
        print_json({"models": [each.as_json() for each in found]})
    elif found:
        print(versions_text(found, with_reasons=name is not None))
        print(
            "\nEach version's figures are from its own held-out data. For the same data, run "
            f"`{program('tessera')} models compare A B`.",
            file=sys.stderr,
        )
    else:
        print(f"No model is registered yet. Try `{program('tessera')} demo`.", file=sys.stderr)


@models.command()
def compare(
    chosen: Annotated[
        list[str], typer.Argument(metavar="A B [C]...", help="Two models or more, of any kind.")
    ],
    data: Annotated[
        str, typer.Option(metavar="SOURCE", help="By default, the first model's held-out data.")
    ] = "",
    overrides: SetOption = None,
    out: SheetOption = "samples",
    as_json: JsonFlag = False,
) -> None:
    """Show models' figures on the same data, the settings that differ, and their samples."""
    from flows.comparison import comparison, prepare
    from flows.config.pipes import from_the_command_line
    from flows.reporting.tables import comparison_text
    from infra.services.embedded import prefect_api

    prepare(chosen, data, overrides or [])  # Before Prefect takes seconds to start.
    with prefect_api(), from_the_command_line():
        result = comparison(chosen, data, overrides or [], out)
    if as_json:
        print_json(result)
    else:
        print(comparison_text(result))


@models.command()
def promote(
    model: Annotated[str, typer.Argument(help="models:/NAME/3 or models:/NAME@challenger.")],
    as_json: JsonFlag = False,
) -> None:
    """Make a version the champion, whatever its metrics."""
    from infra.tracking import registry
    from tasks.evaluation.promotion import decisions

    decisions.promote(version := registry.resolve(model))
    _announce(version.uri, as_json)


@models.command()
def register(
    model: Annotated[str, typer.Argument(help="A version, such as models:/NAME@champion.")],
    step: Annotated[int, typer.Option(help="One of the steps in its run's report.")],
    promote: Annotated[bool, typer.Option("--promote", help="Make it the champion too.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Register another checkpoint of the run that made a version."""
    from infra.services.embedded import prefect_api

    with prefect_api():
        from flows.checkpoint import checkpoint

        result = checkpoint(model, step, promote)
    if as_json:
        print_json(result)
    else:
        champion = result["champion"] or "none"
        print(f"Step {step:,} is {result['model']}. The champion is {champion}.")


@models.command()
def rollback(
    name: Annotated[str, typer.Argument(help="The model's name.")], as_json: JsonFlag = False
) -> None:
    """Give the champion's place back to the version that it took it from."""
    from tasks.evaluation.promotion import decisions

    _announce(decisions.roll_back(name).uri, as_json)


@models.command()
def delete(
    versions: Annotated[
        list[str], typer.Argument(metavar="VERSION...", help="Such as models:/NAME/3.")
    ],
    force: Annotated[bool, typer.Option("--force", help="Even one that has an alias.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete versions for good, with the files that nothing else needs."""
    from rich.filesize import decimal

    from tasks.maintenance.garbage import delete_versions

    result = delete_versions(versions, force)
    if as_json:
        print_json(result)
        return
    print(f"Deleted {', '.join(result['deleted'])}, which freed {decimal(result['bytes'])}.")
    for note in result["notes"]:
        print(note)


def _announce(champion: str, as_json: bool) -> None:
    if as_json:
        print_json({"champion": champion})
    else:
        print(f"{champion} is now the champion.")


@models.command()
def lineage(
    subject: Annotated[
        str,
        typer.Argument(
            metavar="MODEL|PNG",
            help="models:/NAME@champion, models:/NAME/3, a bundle, a checkpoint, or an image "
            "that a model drew.",
        ),
    ],
    as_json: JsonFlag = False,
) -> None:
    """Trace a model back to its parents, VAE, shards, rejects, settings and code."""
    import yaml

    from tasks.artifacts.lineage import describe
    from tasks.artifacts.stored_models import find_model
    from tasks.inference.origins import origin_of

    if subject.lower().endswith(".png"):
        image = origin_of(Path(subject))
        result: dict[str, Any] = {"picture": image}
        if image["model"].startswith("models:/"):  # A file may not choose a path or a URL to read.
            result |= describe(image["model"])
        else:
            result["note"] = "No registered model drew it. For more, name the model in its place."
    else:
        result = describe(find_model(subject).uri)
    if as_json:
        print_json(result)
    else:
        print(yaml.safe_dump(result, sort_keys=False, default_flow_style=None, allow_unicode=True))


@models.command()
def evaluate(
    model: ModelArgument,
    data: Annotated[
        str, typer.Option(metavar="SOURCE", help="By default, its own held-out data.")
    ] = "",
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure a model and draw its sheets, without training it."""
    from flows.config.pipes import from_the_command_line
    from infra.services.embedded import prefect_api

    with prefect_api(), from_the_command_line():
        from flows.evaluation import evaluation
        from tasks.metrics import format_metric

        result = evaluation(model, data, overrides or [])
    if as_json:
        print_json(result)
        return
    for name, value in result["metrics"].items():
        print(f"{name:<34}{format_metric(value)}")
    print(f"The sheets are in {result['stages']['evaluate']['uri']}")


@models.command()
def export(
    model: ModelArgument,
    dest: Annotated[
        Path | None,
        typer.Argument(metavar="[DIR]", help="A new or empty folder. --push needs none."),
    ] = None,
    merge: Annotated[
        bool, typer.Option("--merge", help="Write whole weights in place of a base and adapters.")
    ] = False,
    push: Annotated[
        str | None, typer.Option(metavar="REPO", help="Upload it to this repository on the Hub.")
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Let everyone see that repository.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a model's bundle and card as a folder, or upload them to the Hugging Face Hub."""
    from infra.errors import UserError

    if dest is None and push is None:
        raise UserError("Give a folder to export to, or --push REPO, or both.")
    if public and push is None:
        raise UserError("--public goes with --push REPO.")
    repository = None
    if push is not None:
        from tasks.inference.publishing.pushing import Repository

        repository = Repository.checked(push, public)

    from tasks.inference.publishing.export import export_model

    with contextlib.ExitStack() as stack:
        folder = dest or Path(stack.enter_context(tempfile.TemporaryDirectory()), "model")
        uri = export_model(model, folder, merge, is_for_hub=repository is not None)
        url = repository.push(folder, uri) if repository else None
    if as_json:
        pushed = {"url": url, "private": not public} if url else {}
        print_json({"model": uri, "out": dest and str(dest)} | pushed)
        return
    if dest:
        print(f"Wrote {uri} to {dest}. Add its licence and data to {dest / 'README.md'}.")
    if url:
        print(
            f"Pushed {uri} to {url}, which is {'public' if public else 'private'}. Its card "
            "quotes some training captions and names the data's folder, and has no licence yet."
        )


@app.command()
def playground(
    model: ModelArgument,
    others: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OTHER]...", help="More models, to see beside the first."),
    ] = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="On this machine alone.")] = 7860,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N, mps or xla.")] = "auto",
) -> None:
    """Try a model in the browser, until Ctrl-C."""
    from tasks.inference.playground.server import serve

    serve([model, *(others or [])], port, device)
