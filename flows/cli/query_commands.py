"""What `generate`, `caption`, `rank` and `upscale` do with their options. Slow to import."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from flows.cli.common import print_json
from infra.errors import UserError
from infra.progress import console, progress_bar
from infra.text import decode
from models.config import SamplingConfig
from models.errors import ModelError
from tasks.artifacts.stored_models import find_model
from tasks.inference.gallery import Gallery, describe
from tasks.inference.predictions import Predictor, Request
from tasks.inference.prompt_notes import quoted
from tasks.inference.queries import Query, Task, parse_query, read_queries

Rows = list[dict[str, Any]]
_MAX_NOTED = 10


def run(task: Task, typed: Sequence[tuple[str, list[str]]], options: Mapping[str, Any]) -> None:
    queries = [Query(text, tuple(images)) for text, images in typed]
    if options["prompt_file"]:
        queries += read_queries(options["prompt_file"], task, options["with_id"])
    if not queries and not options["interactive"]:
        what = "draw. Give a PROMPT" if task == "generate" else f"{task}. Give an IMAGE"
        raise UserError(f"There is nothing to {what}, --prompts FILE or --interactive.")
    desk = _Desk(task, options)
    rows = desk.prediction(queries)
    errors = [error for row in rows for error in row.get("errors", ())]
    if options["interactive"]:
        for line in _typed_lines():
            try:
                rows += desk.prediction([parse_query(line, task, options["with_id"])])
            except (UserError, ModelError) as error:
                console.print(f"Error: {error}", style="yellow")
    if options["as_json"]:
        print_json(desk.summary(rows))
    if errors and task != "rank":  # There, a null score is the answer.
        raise UserError(f"{len(errors)} of the images could not be read. Any others are done.")


def _typed_lines() -> Iterator[str]:
    console.print("Type a query on each line, with tabs between fields. Ctrl-D ends.", style="dim")
    for raw in sys.stdin.buffer:
        if (line := decode(raw, "the typed line")).strip():
            yield line


class _Desk:
    def __init__(self, task: Task, options: Mapping[str, Any]) -> None:
        def given(cls: Any) -> dict[str, Any]:
            return {f.name: options[f.name] for f in dataclasses.fields(cls) if f.name in options}

        self._request = Request(task, **given(Request), sampling=given(SamplingConfig))
        stored = find_model(options["model"])
        self._model, self._quiet = stored.uri, options["as_json"]
        self._predictor = Predictor(stored, self._request, options["device"])
        self._gallery = options["out"] and Gallery(options["out"], stored.uri)
        self._sheet: Path | None = None
        self._notes: dict[str, list[str]] = {}

    def prediction(self, queries: Sequence[Query]) -> Rows:
        rows: Rows = []
        self._note(queries)
        with progress_bar("Working") as progress:
            for done, prediction in enumerate(self._predictor(queries), 1):
                if self._gallery:
                    rows += self._gallery.add(prediction, self._request.seed)
                else:
                    rows.append(describe(prediction, self._model))
                for error in prediction.errors:
                    console.print(error, style="yellow")
                progress(done, len(queries))
        sheet = self._gallery and self._gallery.write_sheet()
        self._sheet = sheet or self._sheet
        if not self._quiet:
            self._print(rows)
            if sheet:
                print(f"See them together in {sheet}", flush=True)
        return rows

    def summary(self, rows: Rows) -> dict[str, Any]:
        files: dict[str, Any] = {}
        if self._gallery:
            files = {"out": str(self._gallery.folder), "sheet": self._sheet and self._sheet.name}
        if self._request.task == "caption":
            return files | {"captions": [row.get("caption") for row in rows]}
        files["notes"] = self._notes
        if self._request.task == "rank":
            return files | {"scores": [s for row in rows for s in row["scores"]], "queries": rows}
        return files | {"images": [row for row in rows if "file" in row]}

    def _note(self, queries: Sequence[Query]) -> None:
        """Before the work, so that a misspelt prompt can be stopped."""
        texts = dict.fromkeys(query.text for query in queries if query.text)
        if queries and self._request.negative_prompt:
            texts[self._request.negative_prompt] = None
        draws = self._request.task in ("generate", "upscale")
        found = {text: notes for text in texts if (notes := self._predictor.notes(text, draws))}
        self._notes |= found
        for text in list(found)[:_MAX_NOTED]:
            where = f" on {quoted(text)}" * (len(texts) > 1)
            console.print(f"Note{where}: {' '.join(found[text])}", style="yellow")
        if (more := len(found) - _MAX_NOTED) > 0:
            console.print(f"{more} more prompts have notes, which --json lists.", style="yellow")

    def _print(self, rows: Rows) -> None:
        for row in rows:
            if "caption" in row:
                print(f"{row['inputs'][0]}\t{row['caption']}", flush=True)
            for image, score in zip(row.get("inputs", ()), row.get("scores", ()), strict=False):
                print(f"{image}\t{'null' if score is None else f'{score:.4f}'}", flush=True)
        if num_drawn := sum("file" in row for row in rows):
            print(f"Drew {num_drawn} into {self._gallery.folder}")
