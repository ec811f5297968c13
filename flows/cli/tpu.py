"""Commands that look after rented TPU slices."""

from typing import Annotated, Any

import typer

from flows.cli.common import JsonFlag, print_json

app = typer.Typer(help="List and delete the TPU slices that Tessera rented.", no_args_is_help=True)

Project = Annotated[
    str, typer.Option(envvar="GOOGLE_CLOUD_PROJECT", help="The Google Cloud project's ID.")
]
Zone = Annotated[str | None, typer.Option(help="Look in this zone only.")]


@app.command("list")
def list_slices(project: Project, zone: Zone = None, as_json: JsonFlag = False) -> None:
    """Show the slices that Tessera rented."""
    from infra.tpu.reaping import survey

    slices = survey(project, zone)
    if as_json:
        print_json({"slices": slices})
    elif slices:
        _print_table(slices)
    else:
        print(f"Tessera holds no slices in {zone or project}.")


@app.command()
def reap(
    project: Project,
    ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ID]...", help="Delete these instead, even if they are at work."),
    ] = None,
    zone: Zone = None,
    as_json: JsonFlag = False,
) -> None:
    """Delete Tessera's slices that have failed, been preempted or outlived their deadline."""
    from infra.tpu import reaping

    result = reaping.reap(project, zone, ids or [])
    if as_json:
        print_json(result)
    else:
        lines = [f"Deleted {each['id']}." for each in result["deleted"]]
        lines += [
            f"{each['id']} is {each['state']} and could not be deleted yet. Try again later."
            for each in result["remaining"]
        ]
        print("\n".join(lines) or "There is nothing to delete.")
    if result["remaining"]:
        raise typer.Exit(1)


def _print_table(rows: list[dict[str, Any]]) -> None:
    cells = [[name.upper() for name in rows[0]]]
    cells += [["" if value is None else str(value) for value in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
