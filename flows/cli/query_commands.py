"""The work of the commands `generate`, `caption`, `rank`, `upscale` and `repeat`."""

import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from flows.cli.common import print_json
from infra.errors import UserError
from infra.progress import console, progress_bar
from infra.text import decode
from models.errors import ModelError
from models.request import GenerateRequest
from tasks.artifacts.stored_models import find_model
from tasks.inference.gallery import Gallery, describe
from tasks.inference.predictions import Predictor
from tasks.inference.prompt_notes import PromptNotes, quoted
from tasks.inference.queries import Query, parse_query, read_queries
from tasks.inference.repeating import Repeater, SavedImage

Rows = list[dict[str, Any]]
"""Answers, as the lines of a gallery's listing."""
_MAX_NOTES_PRINTED = 10


def run(
    request: GenerateRequest, typed: Sequence[tuple[str, list[str]]], options: Mapping[str, Any]
) -> None:
    """Answer the queries on the command line, then those in a file, then any that are typed in."""
    task = request.task
    queries = [Query(text, tuple(images)) for text, images in typed]
    if options["prompt_file"]:
        queries += read_queries(options["prompt_file"], task, options["with_id"])
    if not queries and not options["interactive"]:
        what = "draw. Give a PROMPT" if task == "generate" else f"{task}. Give an IMAGE"
        raise UserError(f"There is nothing to {what}, --prompts FILE or --interactive.")
    session = _Session(request, options)
    rows = session.answer(queries)
    num_errors = sum(len(row.get("errors", ())) for row in rows)
    if options["interactive"]:
        for line in _typed_lines():
            try:
                rows += session.answer([parse_query(line, task, options["with_id"])])
            except (UserError, ModelError) as error:
                _warn(f"Error: {error}")
    if options["as_json"]:
        print_json(session.summary(rows))
    if num_errors and task != "rank":  # For `rank`, a null score is the answer.
        raise UserError(f"{num_errors} of the images could not be read. Any others are done.")


def repeat(model: str, files: Sequence[str], device: str, out: Path, as_json: bool) -> None:
    """Draw some PNGs again, and say of each whether its pixels came out the same."""
    if model.lower().endswith(".png"):
        named = SavedImage.read(model).model
        raise UserError(
            f"{model} says that {quoted(named)} drew it, but a file cannot choose what is opened. "
            f"Name the model first: tessera repeat MODEL {shlex.quote(model)}"
        )
    if not files:
        raise UserError("There is nothing to repeat. Give a PNG that the model drew.")
    originals = [SavedImage.read(file) for file in files]
    repeater = Repeater(model, device)
    rows: Rows = []
    with progress_bar("Drawing") as progress:
        for done, original in enumerate(originals, 1):
            uri, prediction, origin = repeater(original)
            (row,) = Gallery(out, uri).add(prediction, origin)
            difference = original.difference_from(prediction.images[0])
            rows.append(row | {"original": original.url, "max_difference": difference})
            progress(done, len(originals))
    if as_json:
        print_json({"out": str(out), "images": rows})
        return
    for row in rows:
        print(f"{out / row['file']} {_likeness(row['max_difference'])} {row['original']}")
    if any(row["max_difference"] != 0 for row in rows):
        _warn(
            "Another device or size of batch rounds differently, which changes an image a little "
            "or, seldom, a lot. The original may also have been edited."
        )


def _likeness(max_difference: int | None) -> str:
    if max_difference is None:
        return "has another size than"
    if max_difference:
        return f"differs by up to {max_difference} of 255 levels from"
    return "has the same pixels as"


class _Session:
    """One command's model and output folder, which may answer queries several times over."""

    def __init__(self, request: GenerateRequest, options: Mapping[str, Any]) -> None:
        stored = find_model(options["model"])
        self._request = request
        self._model_uri = stored.uri
        self._prints_answers = not options["as_json"]
        self._predictor = Predictor(stored, request, options["device"])
        self._notes_on = PromptNotes(stored, self._predictor.bundle)
        self._gallery = options["out"] and Gallery(options["out"], stored.uri)
        self._sheet_name: str | None = None
        self._notes: dict[str, list[str]] = {}

    def answer(self, queries: Sequence[Query]) -> Rows:
        """Answer some queries, save what is drawn, and tell the user."""
        self._print_notes(queries)
        rows: Rows = []
        with progress_bar("Working") as progress:
            for done, prediction in enumerate(self._predictor(queries), 1):
                if self._gallery:
                    rows += self._gallery.add(
                        prediction, self._predictor.origin, self._request.images()
                    )
                else:
                    rows.append(describe(prediction, self._model_uri))
                for error in prediction.errors:
                    _warn(error)
                progress(done, len(queries))
        sheet = self._gallery and self._gallery.write_sheet()
        if sheet:
            self._sheet_name = sheet.name
        if self._prints_answers:
            self._print_answers(rows)
            if sheet:
                print(f"See them together in {sheet}")
            sys.stdout.flush()  # Another program may be waiting for them before it types more.
        return rows

    def summary(self, rows: Rows) -> dict[str, Any]:
        """Return what `--json` prints."""
        summary: dict[str, Any] = {}
        if self._gallery:
            summary = {"out": str(self._gallery.folder), "sheet": self._sheet_name}
        if self._request.task == "caption":
            return summary | {"captions": [row.get("caption") for row in rows]}
        summary["notes"] = self._notes
        if self._request.task == "rank":
            scores = [score for row in rows for score in row["scores"]]
            return summary | {"scores": scores, "queries": rows}
        return summary | {"images": [row for row in rows if "file" in row]}

    def _print_notes(self, queries: Sequence[Query]) -> None:
        """Warn of prompts before the work, so that the user can stop and mend a misspelt one."""
        prompts = dict.fromkeys(query.text for query in queries if query.text)
        if queries and self._request.negative_prompt:
            prompts[self._request.negative_prompt] = None
        draws = self._request.task != "rank"
        found = {prompt: notes for prompt in prompts if (notes := self._notes_on(prompt, draws))}
        self._notes |= found
        for prompt in list(found)[:_MAX_NOTES_PRINTED]:
            heading = f"Note on {quoted(prompt)}" if len(prompts) > 1 else "Note"
            _warn(f"{heading}: {' '.join(found[prompt])}")
        if len(found) > _MAX_NOTES_PRINTED:
            _warn(f"{len(found) - _MAX_NOTES_PRINTED} more prompts have notes, which --json lists.")

    def _print_answers(self, rows: Rows) -> None:
        for row in rows:
            if "caption" in row:
                print(row["inputs"][0], row["caption"], sep="\t")
            if "scores" in row:
                for image, score in zip(row["inputs"], row["scores"], strict=True):
                    print(image, "null" if score is None else f"{score:.4f}", sep="\t")
        if num_drawn := sum("file" in row for row in rows):
            print(f"Drew {num_drawn} into {self._gallery.folder}")


def _typed_lines() -> Iterator[str]:
    console.print("Type a query on each line, with tabs between fields. Ctrl-D ends.", style="dim")
    for raw in sys.stdin.buffer:
        line = decode(raw, "the typed line")
        if line.strip():
            yield line


def _warn(message: str) -> None:
    console.print(message, style="yellow")
