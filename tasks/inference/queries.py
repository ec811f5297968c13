"""Queries, and the tab-separated lines that hold them."""

import re
from dataclasses import dataclass, replace

from infra import storage
from infra.errors import UserError
from infra.text import decode
from tasks.inference import Task

_FORMS = {
    "generate": "TEXT",
    "caption": "IMAGE",
    "rank": "TEXT<tab>IMAGE<tab>IMAGE...",
    "upscale": "TEXT<tab>IMAGE",
}
_NUM_FIELDS = {"generate": 1, "caption": 1, "upscale": 2}


@dataclass(frozen=True)
class Query:
    text: str = ""
    images: tuple[str, ...] = ()
    """Paths or URLs."""
    id: str | None = None
    """Names the subfolder for its images."""


def parse_query(line: str, task: Task, with_id: bool = False) -> Query:
    """One field more than the task needs is an id. For `rank`, only `with_id` can tell."""
    fields = [field.strip() for field in line.rstrip().split("\t")]
    expected = _NUM_FIELDS.get(task)
    has_id = with_id or len(fields) - 1 == expected
    name = fields.pop(0) if has_id else None
    if not (len(fields) == expected if expected else len(fields) > 1):
        form = ("ID<tab>" if with_id else "[ID<tab>]") + _FORMS[task]
        raise UserError(f"Expected {form}, not {line.strip()[:80]!r}.")
    text = "" if task == "caption" else fields.pop(0)
    return Query(text, tuple(fields), name)


def read_queries(url: str, task: Task, with_id: bool = False) -> list[Query]:
    """A query for each line that is not blank. All are checked before any is answered."""
    url = storage.absolute(url)
    queries = []
    # Not `splitlines`, which also ends a line at a form feed or a Unicode separator.
    for number, line in enumerate(re.split(r"\r\n?|\n", _read_text(url)), 1):
        if line.strip():
            try:
                query = parse_query(line, task, with_id)
            except UserError as error:
                raise UserError(f"{url}, line {number}: {error}") from None
            queries.append(replace(query, images=tuple(_find(i, url) for i in query.images)))
    if not queries:
        raise UserError(f"{url} has no queries. Put one on each line, as {_FORMS[task]}.")
    return queries


def _find(image: str, query_file: str) -> str:
    """A relative path starts from the working folder, or failing that from the file's."""
    here = storage.absolute(image)
    if not storage.is_local(image) or storage.exists(here):
        return here
    return storage.join(query_file, "..", image.replace("\\", "/"))


def _read_text(url: str) -> str:
    try:
        data = storage.read_bytes(url)
    except OSError as error:
        raise UserError(f"Cannot read the prompts in {url}: {error}") from None
    return decode(data, url)
