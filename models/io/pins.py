"""Keeping a published model's commit and licence in a file beside the description that names it.

Stage keys hash descriptions. A commit and a licence change when someone edits a model's card, and
decide nothing that is computed, so they go in a pin file, which no key includes.
"""

import json
from collections.abc import Callable
from typing import Any

SUFFIX = ".pin.json"
REFERENCES = ("base", "text_encoder")
"""The entries of a description that name a published model."""
PINNED = ("revision", "licence")


def split(part: str, description: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the contents of the files that describe the "vae" or the "transformer", by name."""
    description = dict(description)
    pins = {}
    for entry in REFERENCES:
        # A reference without a digest has only its revision to say which weights it means.
        if "digest" in (reference := description.get(entry, {})):
            pins[entry] = {name: reference[name] for name in PINNED}
            description[entry] = {k: v for k, v in reference.items() if k not in PINNED}
    files = {f"{part}.json": description}
    return files | {part + SUFFIX: pins} if pins else files


def joined(part: str, read: Callable[[str], bytes]) -> dict[str, Any]:
    """Undo `split`. `read` gives the content of a bundle's file."""
    description = json.loads(read(f"{part}.json"))
    for entry in REFERENCES:
        if entry in description and "revision" not in description[entry]:
            description[entry] |= json.loads(read(part + SUFFIX))[entry]
    return description
