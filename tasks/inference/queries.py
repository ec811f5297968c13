"""Queries, which are the prompts and images that a model is asked about, and files of them.

A file has one query on each line, with tabs between its fields, as in CogView.
"""

import re
from dataclasses import dataclass, replace

from infra import storage
from infra.errors import UserError
from infra.text import decode
from models.request import Task

_FORMS = {
    "generate": "TEXT",
    "caption": "IMAGE",
    "rank": "TEXT<tab>IMAGE<tab>IMAGE...",
    "upscale": "TEXT<tab>IMAGE",
}
_NUM_FIELDS = {"generate": 1, "caption": 1, "upscale": 2}
"""A line for `rank` may have any number of images."""


@dataclass(frozen=True)
class Query:
    text: str = ""
    images: tuple[str, ...] = ()
    """Paths or URLs."""
    id: str | None = None
    """Names the subfolder for its images."""


def parse_query(line: str, task: Task, with_id: bool = False) -> Query:
    """Parse one line. A spare first field is an id, but for `rank` only `with_id` can say so."""
    fields = [field.strip() for field in line.rstrip().split("\t")]
    expected = _NUM_FIELDS.get(task)
    has_id = with_id or len(fields) - 1 == expected
    query_id = fields.pop(0) if has_id else None
    is_complete = len(fields) == expected if expected else len(fields) > 1
    if not is_complete:
        form = ("ID<tab>" if with_id else "[ID<tab>]") + _FORMS[task]
        raise UserError(f"Expected {form}, not {line.strip()[:80]!r}.")
    text = "" if task == "caption" else fields.pop(0)
    return Query(text, tuple(fields), query_id)


def read_queries(url: str, task: Task, with_id: bool = False) -> list[Query]:
    """Parse every line of a file that is not blank, so that a bad one is found before any work."""
    url = storage.absolute(url)
    try:
        text = decode(storage.read_bytes(url), url)
    except OSError as error:
        raise UserError(f"Cannot read the prompts in {url}: {error}") from None
    queries = []
    # Not `splitlines`, which also ends a line at a form feed or a Unicode separator.
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line.strip():
            try:
                query = parse_query(line, task, with_id)
            except UserError as error:
                raise UserError(f"{url}, line {number}: {error}") from None
            images = tuple(_locate(image, url) for image in query.images)
            queries.append(replace(query, images=images))
    if not queries:
        raise UserError(f"{url} has no queries. Put one on each line, as {_FORMS[task]}.")
    return queries


def _locate(image: str, query_file: str) -> str:
    """Resolve a relative path from the working folder, or failing that from the file's."""
    here = storage.absolute(image)
    if not storage.is_local(image) or storage.exists(here):
        return here
    return storage.join(query_file, "..", image.replace("\\", "/"))
