"""The commands `check`, `curate` and `export`, which work on data without training.

Each imports what it needs when it runs, so that `tessera --help` stays quick.
"""

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol

import typer

from flows.cli.common import JsonFlag, SetOption, print_json
from infra.errors import UserError

if TYPE_CHECKING:
    from infra.progress import Progress
    from infra.storage.manifest import Manifest
    from tasks.data.config import DataConfig
    from tasks.stages.curate.config import CurateConfig

# The details of the report that `check --json` prints.
_CHECK_DETAILS = (
    *("formats", "notes", "reasons", "spreads"),
    *("captions_from", "passed_over", "split_files", "by_source"),
)
_BYTES_WORTH_A_WORD = 10**7
# Setting one of these asks an export for the images as a model would see them.
_POLICY_KEYS = {
    f"data.{name}" for name in ("image_size", "image_width", "channels", "fit", "background")
}

app = typer.Typer()

Source = Annotated[
    str, typer.Argument(metavar="SOURCE", help="The captioned images: a folder, file, glob or URL.")
]
Sources = Annotated[
    list[str],
    typer.Argument(
        metavar="SOURCE...", help="The captioned images: folders, files, globs or URLs."
    ),
]
EvalSource = Annotated[
    str | None, typer.Option(metavar="SOURCE", help="Held-out data, to look for overlap with.")
]
ImageSize = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Make images into squares of this side.")
]


@app.command()
def check(
    source: Sources,
    eval_source: EvalSource = None,
    image_size: ImageSize = None,
    sheet: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to put the PNG sheet of crops.")
    ] = None,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Report what training would keep and reject, and copies and junk.

    --set takes data.* and storage, where the decoded images are kept for a run.
    """
    from infra import storage
    from infra.images import encode_png
    from infra.progress import console, progress_bar
    from infra.storage import leases
    from infra.storage.manifest import digest
    from tasks.data.check.inspection import check_dataset
    from tasks.data.check.report import copy_lines, one_line, plain_report

    settings = _settings(overrides, source, eval_source=eval_source, image_size=image_size)
    root = _writable_root(settings)
    config = settings.curate.reading(settings.data)
    given = {key.removeprefix("data.") for key in _keys(overrides)}
    if image_size:
        given.add("image_size")
    name = digest(" ".join(map(storage.absolute, source)))[:8]
    sheet = sheet or storage.home() / "checks" / f"{name}.png"
    with contextlib.ExitStack() as stack:
        stack.enter_context(leases.running(root, "check", console.print))
        with progress_bar("Checking") as progress:
            checked = stack.enter_context(check_dataset(config, root, given, progress))
        found = checked.inspection
        survey = checked.survey
        counts = found.summary.counts
        details = found.summary.details
        if image := survey.sheet():
            storage.write_bytes(storage.absolute(str(sheet)), encode_png(image))
        if as_json:
            print_json(
                {
                    **counts,
                    **{name: details[name] for name in _CHECK_DETAILS},
                    "fitting": details.get("fitting"),
                    "duplicate_groups": list(survey.duplicate_groups()),
                    "warnings": list(survey.warnings()),
                    "rejects": [dataclasses.asdict(each) for each in found.rejects()],
                    "problem": found.problem,
                    "sheet": str(sheet) if image else None,
                    "decoded": checked.num_decoded,
                    "bytes_kept": checked.bytes_kept,
                }
            )
        else:
            print(plain_report(counts, details))
            for each in found.rejects():
                print(one_line(f"{each.where}: {each.reason}: {each.detail}"))
            for line in copy_lines(survey.duplicate_groups()):
                print(line)
            for warning in survey.warnings():
                print(one_line(f"Warning: {warning}"))
            if image:
                print(f"Some of the crops are in {sheet}")
            if checked.bytes_kept >= _BYTES_WORTH_A_WORD:
                print(
                    f"{checked.bytes_kept / 1e6:,.0f} MB of decoded images wait in {root} for a "
                    "run or another check. `tessera gc` removes them once they are old."
                )
    if found.problem and not counts["kept"]:
        raise UserError(found.problem)
    if found.problem:
        console.print(f"Training would stop: {found.problem.splitlines()[0]}", style="yellow")


@app.command()
def curate(
    sources: Sources,
    eval_source: EvalSource = None,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Caption images, and find copies and junk. --set takes curate.*, data.* and storage."""
    from infra.progress import console, progress_bar
    from tasks.data.check.report import aligned
    from tasks.data.shards import REPORT
    from tasks.stages.curate.output import dropped
    from tasks.stages.curate.report import facts

    settings = _settings(overrides, sources, eval_source=eval_source)
    if not settings.curate.is_asked_for(settings.data):
        console.print(
            "No curation was asked for, so nothing will be dropped. Try --set curate.blank=true "
            "--set curate.near_duplicates=true.",
            style="yellow",
        )
    with progress_bar("Curating") as progress:
        curated = _curate(settings, progress)
    report = curated.files[REPORT].url
    details = curated.details
    if as_json:
        counts = ("read", "kept", "rejected", "model_labelled")
        print_json(
            {name: curated.metrics[name] for name in counts}
            | {"dropped": list(dropped(curated)), "report": report, "uri": curated.uri}
            | {name: details[name] for name in ("by_source", "notes")}
        )
    else:
        print(aligned(list(facts(curated)), details["notes"]))
        print(f"The report is {report}")


@app.command()
def export(
    source: Source,
    dest: Annotated[str, typer.Argument(metavar="DEST", help="A new folder or URL.")],
    format: Annotated[
        Literal["folder", "webdataset", "tfrecord", "mds"],
        typer.Option(help="A folder has PNGs as a model would see them, and captions.jsonl."),
    ],
    image_size: ImageSize = None,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Convert a dataset. Shards get the original files, unless a size or a fit is given.

    With curate.* settings, it writes the curated set.
    """
    from infra import storage
    from infra.progress import progress_bar
    from tasks.data.check.export import REJECTS, export_dataset
    from tasks.data.check.report import plain_report

    settings = _settings(overrides, [source], image_size=image_size)
    curates = settings.curate.is_asked_for(settings.data)
    resize = format == "folder" or bool(image_size or _keys(overrides) & _POLICY_KEYS)
    with progress_bar("Exporting") as progress:
        summary = export_dataset(
            settings.curate.reading(settings.data),
            dest,
            format,
            resize=resize,
            allow_pipe=True,
            progress=progress,
            curate=functools.partial(_curate, settings, progress) if curates else None,
        )
    counts = summary.counts
    num_samples = counts["num_train"] + counts["num_eval"]
    if as_json:
        totals = {name: counts[name] for name in ("read", "kept", "rejected")}
        if curates:
            totals["dropped"] = counts["dropped"]
        reading = ("captions_from", "passed_over", "notes")
        totals |= {name: summary.details[name] for name in reading}
        print_json(totals | {"samples": num_samples, "uri": storage.absolute(dest)})
        return
    print(plain_report(counts, summary.details))
    print(f"Wrote {num_samples:,} samples to {dest}")
    if counts["rejected"]:
        print(f"The rejects are listed in {storage.join(dest, REJECTS)}")


class _Settings(Protocol):
    data: "DataConfig"
    curate: "CurateConfig"
    storage: str | None


def _keys(overrides: list[str] | None) -> set[str]:
    return {override.partition("=")[0].strip() for override in overrides or []}


def _settings(overrides: list[str] | None, sources: list[str], **options: object) -> _Settings:
    """Build those of a run's settings that concern its data, from a command's options."""
    from flows.config import settings
    from tasks.data.config import DataConfig
    from tasks.stages.curate.config import CurateConfig

    given = {name: value for name, value in options.items() if value is not None}
    given["source"] = sources if len(sources) > 1 else sources[0]
    groups: Any = [("data", DataConfig), ("curate", CurateConfig), ("storage", str | None)]
    values = {"data": given, "curate": {}, "storage": None}
    return settings.build(dataclasses.make_dataclass("Settings", groups), values, overrides or [])


def _writable_root(settings: _Settings) -> str:
    from infra import storage
    from infra.storage.destinations import check_destination

    root = storage.root_or_default(settings.storage)
    check_destination(root, advice="Set another `storage`.")
    return root


def _curate(settings: _Settings, progress: "Progress") -> "Manifest":
    """Curate in the storage that runs use, so that a run finds what has been computed here."""
    from infra.progress import console
    from infra.storage import leases
    from tasks.artifacts.migrations.commit_keys import keying_for
    from tasks.stages.curate.curation import Curation

    root = _writable_root(settings)
    with keying_for(root), leases.running(root, "curate", console.print):
        curation = Curation.of(settings.data, settings.curate)
        return curation.run(root, allow_pipe=True, progress=progress, warn=console.print)[0]
