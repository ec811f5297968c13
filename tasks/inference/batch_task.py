"""The batch flow's Prefect task, which reads the queries and reports on their answers."""

import dataclasses
import json
import logging
import re
from typing import Any

from infra import storage
from infra.errors import UserError
from infra.storage.manifest import Manifest
from models.request import GenerateRequest, Task
from tasks.artifacts.stored_models import StoredModel
from tasks.inference.batches import predict_in_parts
from tasks.inference.gallery import LISTING
from tasks.inference.queries import Query, parse_query, read_queries
from tasks.jobs.stage_tasks import StageResult, Stopwatch, stage_task
from tasks.reporting import format_metric, log, publish_image, publish_markdown, say, stage_progress
from tasks.reporting.markdown import code, join, section, table

_ROWS_SHOWN = 20
# One line that is a URL, starts as a path does, has a slash but no space, or ends in a suffix.
_PATH = re.compile(r"(\w+://|[~.]*/).*|[^\s/]+/\S*|[^\t\n]*\w\.[A-Za-z]\w{1,4}")
_IMAGE = re.compile(r".*\.(png|jpe?g|webp|gif|bmp|tiff?|avif|heic)", re.IGNORECASE)


@stage_task
def predict(
    model: StoredModel,
    prompts: str,
    out: str,
    request: GenerateRequest,
    with_id: bool,
    part_size: int,
) -> StageResult:
    """Answer `prompts`, which is a file of queries or the lines themselves, into `out`."""
    stopwatch = Stopwatch(request.task)
    queries = queries_in(prompts, request.task, with_id)
    if not out:
        raise UserError("Name a folder or a URL for the answers, in `out`.")
    storage.check_writable(out, "Choose another folder.")
    if not storage.is_local(out):  # Workers that share no disk with us can read the bucket.
        model = dataclasses.replace(model, files=model.copy_to(out).files)
    with stage_progress("Answering") as progress:
        output = predict_in_parts(model, request, queries, out, part_size, progress)
    if errors := output.metrics["errors"]:
        say(f"{errors} images could not be read. See `errors` in the listing.", logging.WARNING)
    if replaced := output.metrics["replaced"]:
        say(
            f"The model knows only a few captions, and {replaced:,} of the images show the nearest "
            "of them in place of the prompt. See `drawn_caption` in the listing.",
            logging.WARNING,
        )
    _show(output, model.uri)
    return stopwatch.result(output, output.metrics["computed_parts"] > 0, "queries", "images")


def queries_in(prompts: str, task: Task, with_id: bool) -> list[Query]:
    """Read the file that `prompts` names, or else parse it. A mistyped path is never drawn."""
    if not prompts.strip():
        raise UserError("There are no prompts. Type one on each line, or name a file of them.")
    is_one_image = task == "caption" and _IMAGE.fullmatch(prompts)
    if not is_one_image and _names_a_file(prompts):
        return read_queries(prompts, task, with_id)
    typed = [parse_query(line, task, with_id) for line in prompts.split("\n") if line.strip()]
    log(f"Taking what was typed as {len(typed):,} {'line' if len(typed) == 1 else 'lines'}.")
    # Workers may run in another folder.
    return [
        dataclasses.replace(query, images=tuple(map(storage.absolute, query.images)))
        for query in typed
    ]


def _names_a_file(prompts: str) -> bool:
    if "\n" in prompts or "\t" in prompts:
        return False
    return bool(_PATH.fullmatch(prompts)) or storage.exists(storage.absolute(f"./{prompts}"))


def _show(output: Manifest, model: str) -> None:
    """Put where the answers are, and the first of them, on the run's page."""
    log(f"The answers are in {output.uri}")
    part_name = output.details["first_part"]
    part = storage.join(output.uri, part_name)
    counts = output.metrics
    lines = storage.read_bytes(storage.join(part, LISTING)).splitlines()[:_ROWS_SHOWN]
    rows = [_table_row(json.loads(line), part_name) for line in lines]
    report = join(
        f"The answers of {code(model)} are in {code(output.uri)}, and {code(LISTING)} there lists "
        f"them all. Lines: {counts['queries']:,}. Images: {counts['images']:,}.",
        section("The first answers", table(["Asked", "Answer"], rows)),
    )
    publish_markdown("answers", report)
    if sheets := [name for name in storage.list_names(part) if name.endswith("-sheet.png")]:
        # The sheet is the last of them. An image for the prompt "sheet" has such a name too.
        url = storage.join(part, max(sheets))
        publish_image("images", storage.read_bytes(url), "The first images", url)


def _table_row(answer: dict[str, Any], part_name: str) -> list[str]:
    """Turn a row of a part's listing into two cells: what was asked, and what was answered."""
    inputs = [url.rpartition("/")[2] for url in answer.get("inputs", ())]
    scores = ["none" if each is None else format_metric(each) for each in answer.get("scores", ())]
    file = f"{part_name}/{answer['file']}" if "file" in answer else None
    asked = [answer["prompt"], *inputs]
    drawn = answer.get("drawn_caption") and f"drawn as: {answer['drawn_caption']}"
    given = [file, drawn, answer.get("caption"), *scores, *answer.get("errors", ())]
    return [
        ", ".join(code(each, in_table=True) for each in cell if each) for cell in (asked, given)
    ]
