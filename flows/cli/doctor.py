"""The command that says what a run will meet on this machine."""

import shutil
import textwrap
from typing import Annotated

import typer

from flows.cli.common import JsonFlag, SetOption, print_json

app = typer.Typer()

_INDENT = 18


@app.command()
def doctor(
    config: Annotated[
        str | None,
        typer.Argument(metavar="[CONFIG]", help="Also check this run's storage and its base."),
    ] = None,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Check the device, the disks, the Hub, the storage and the servers, in under a minute."""
    from flows.config import load_config
    from flows.doctor import examine
    from infra.progress import without_control_codes

    findings = examine(load_config(config or "small", overrides=overrides or []))
    has_failed = any(each.status == "failed" for each in findings)
    if as_json:
        print_json({"ok": not has_failed, "checks": [each._asdict() for each in findings]})
    else:
        wrapper = textwrap.TextWrapper(
            shutil.get_terminal_size((120, 0)).columns,
            subsequent_indent=" " * _INDENT,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for name, status, message in findings:
            print(wrapper.fill(f"{name:<10}{status:<8}{without_control_codes(message)}"))
    if has_failed:
        raise typer.Exit(2)
