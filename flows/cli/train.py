"""Commands that train a model."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from flows.cli.common import JsonFlag, SetOption, print_json, program

app = typer.Typer()

ConfigArgument = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A recipe, such as small, or a config file.")
]
DataOption = Annotated[
    str | None, typer.Option(metavar="SOURCE", help="The images: a folder, file, glob or URL.")
]


@app.command()
def run(
    config: ConfigArgument,
    data: DataOption = None,
    name: Annotated[str | None, typer.Option(help="Register the model under this name.")] = None,
    until: Annotated[
        str, typer.Option(metavar="STAGE", help="Stop after this stage.")
    ] = "register",
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Shard, train, evaluate and register. Run it again to resume."""
    result = _run_pipeline(config, data, name, overrides or [], until)
    if as_json:
        print_json(result)
        return
    from infra.storage.manifest import Manifest

    last = list(result["stages"].values())[-1]
    if "choice" in result:
        print(f"Report:  {result['choice']['report']}")
    if "evaluate" in result["stages"]:
        evaluation = Manifest.load(result["stages"]["evaluate"]["uri"])
        print(f"Samples: {evaluation.files['samples.png'].url}")
    if result["model"]:
        print(f"Model:   {result['model']} ({_standing(result)})")
        print(f"Next:    {_next_step(result)}")
    else:
        print(f"Output:  {last['uri']}")


def _next_step(result: dict[str, Any]) -> str:
    from tasks.artifacts.stored_models import find_model
    from tasks.stages.register.task import no_champion_yet

    if result["champion"] is None:
        return no_champion_yet(result["model"])
    trigger = "choice" in result and find_model(result["stages"]["choose"]["uri"]).spec.trigger
    prompt = shlex.quote(f"{trigger} on a beach") if trigger else '"a prompt"'
    return f"{program('tessera')} generate {result['model']} {prompt}"


def _standing(result: dict[str, Any]) -> str:
    if result["champion"] == result["model"]:
        return "now the champion" if result["promoted"] else "still the champion"
    return f"the champion is {result['champion']}" if result["champion"] else "not promoted"


@app.command()
def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the images.")] = Path("samples"),
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Train a model on drawn shapes in a few minutes, and show what it learned."""
    result = _run_pipeline("demo", None, None, overrides or [], "register")

    from tasks.demo.show import show

    result |= show(result["model"], out)
    if as_json:
        print_json(result)
        return
    trained = result["correct"]["trained"]
    held_out = result["correct"]["held_out"]
    print(
        f"\nRight colour and shape: {trained:.0%} of samples, and {held_out:.0%} for pairs never "
        f"seen in training.\nThe images are in {result['sheet']}\n\nTry next:\n"
        f'  {program("tessera")} generate {result["model"]} "a purple diamond" -n 8\n'
        f"  {program('tessera')} run small --data FOLDER_OF_YOUR_IMAGES\n"
        f"  {program('tessera')} up    # This run in Prefect's and MLflow's pages"
    )


def _run_pipeline(
    config: str, data: str | None, name: str | None, overrides: list[str], until: Any
) -> dict[str, Any]:
    from flows.config import load_config

    # A mistake in the settings is reported before anything slow is imported.
    run = load_config(config, data, name, overrides)

    from flows.config.pipes import from_the_command_line
    from infra.services.embedded import prefect_api

    def checks() -> None:
        """The flow does the same, but only after Prefect has taken seconds to start."""
        from flows.planning.image_settings import with_parents_images
        from flows.planning.preflight import check

        check(with_parents_images(run), until)

    with prefect_api(checks):
        from flows.pipeline import pipeline

        with from_the_command_line():
            return pipeline(config, data, name, overrides, until)
