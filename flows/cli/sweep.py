"""The command that tries several values of some settings."""

import shlex
from typing import Annotated

import typer

from flows.cli.common import JsonFlag, SetOption, SheetOption, print_json, program
from flows.cli.train import ConfigArgument, DataOption

app = typer.Typer()


@app.command()
def sweep(
    config: ConfigArgument,
    vary: Annotated[
        list[str],
        typer.Option(metavar="KEY=A,B", help="A setting and the values to try. May be repeated."),
    ],
    data: DataOption = None,
    name: Annotated[str | None, typer.Option(help="The name of the MLflow experiment.")] = None,
    overrides: SetOption = None,
    out: SheetOption = "samples",
    as_json: JsonFlag = False,
) -> None:
    """Train every combination of some settings, and compare them. Run it again to resume."""
    from flows.config.pipes import from_the_command_line
    from flows.config.variants import variants
    from infra.services.embedded import prefect_api

    data = data or ""
    name = name or ""
    overrides = overrides or []
    # Mistakes show here, before Prefect takes seconds to start.
    planned = variants(config, data, name, overrides, vary)
    with prefect_api():
        from flows.reporting.tables import comparison_text
        from flows.sweep import sweep as flow

        with from_the_command_line():
            result = flow(config, vary, data, name, overrides, out)
    if as_json:
        print_json(result)
        return
    print(f"{comparison_text(result)}\n")
    if result["best"] is None:
        print("Nothing is registered, and no run is recommended.")
        return
    best = next(each for each in planned if each.label == result["best"])
    flags = [("--data", data), ("--name", name), *(("--set", s) for s in best.overrides)]
    words = shlex.join(["run", config, *(word for flag in flags if flag[1] for word in flag)])
    print(
        "Nothing is registered. To register the best, which trains nothing again, run:\n"
        f"  {program('tessera')} {words}"
    )
