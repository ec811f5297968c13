"""Naming and tagging a run in Prefect, without undoing what a person has given it."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import prefect
from coolname.data import config as _word_lists

_GIVEN = "tessera.given"
"""The flow run's label that records the name and the tags which Tessera gave it."""
# Prefect's form fills in an adjective and an animal. Its older form has a Greek letter and a star,
# and its server takes two words from coolname's lists.
_NAME_FROM_FORM = re.compile(
    "(Awesome|Ergonomic|Fantastic|Generic|Gorgeous|Handcrafted|Handmade|Incredible|Intelligent"
    r"|Licensed|Practical|Refined|Rustic|Sleek|Small|Tasty|Unbranded)-[A-Za-z](?:[^\W\d]|[' -])*"
)
_NAME_FROM_OLDER_FORM = re.compile(
    "(?:alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|lambda|mu|nu|xi|omicron|pi|rho"
    r"|sigma|tau|upsilon|phi|chi|psi|omega)\d*-(?P<star>[a-z-]+)"
)


def show(client: Any, run: Any, parts: Sequence[str]) -> str:
    """Make `parts` the run's tags and, joined, its name. Return the name that it then has."""
    given = _given(run)
    is_ours = run.name == " ".join(given) or is_random(run.name)
    name = " ".join(parts) if is_ours else run.name
    tags = dict.fromkeys([*parts, *(tag for tag in run.tags if tag not in given)])
    client.update_flow_run(run.id, name=name, tags=list(tags))
    client.update_flow_run_labels(run.id, {_GIVEN: json.dumps(parts)})
    return name


def show_outcome(client: Any, run: Any, outcome: str) -> str:
    """Add an outcome to the title of a run that could not do so itself. Return its name."""
    parts = [each for each in _given(run) if each not in ("stopped", "crashed", "failed")]
    return show(client, run, [*parts, outcome]) if parts else run.name


def _given(run: Any) -> list[str]:
    return json.loads(str(run.labels.get(_GIVEN, "[]")))


def is_random(name: str) -> bool:
    """Guess whether Prefect made a run's name up, of which it keeps no record."""
    if older := _NAME_FROM_OLDER_FORM.fullmatch(name):
        return set(older["star"].split("-")) <= _words_of_older_form()  # Unlike "beta-test".
    first, _, rest = name.partition("-")
    is_from_server = first in _words("adj_any") and rest in _words("subj")
    return is_from_server or bool(_NAME_FROM_FORM.fullmatch(name))


def _words(kind: str) -> set[str]:
    """Return the words in one of coolname's lists, and in the lists that it includes."""
    entry: Any = _word_lists[kind]
    return set(entry.get("words", ())).union(*map(_words, entry.get("lists", ())))


@functools.cache
def _words_of_older_form() -> set[str]:
    """Return the words in the long lists of the older UI's script, the only place that has them."""
    words: set[str] = set()
    for script in Path(prefect.__file__).parent.glob("server/ui/assets/index-*.js"):
        for listed in re.findall(r"`([a-z.-]{200,})`", script.read_text()):
            words.update(re.split("[.-]", listed))
    return words
