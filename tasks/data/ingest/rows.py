"""What the scan and the workers both do to a record: its captions, and its side of the split."""

import json

from tasks.data.scratch import printable, rank

RANKS = 2**60


def stored_captions(captions: tuple[str, ...], max_length: int) -> tuple[str, int]:
    """Captions as a JSON list, and how many were cut."""
    kept = [printable(cut_caption(each, max_length)) for each in captions]
    return json.dumps(kept), sum(len(each) > max_length for each in captions)


def cut_caption(caption: str, max_length: int) -> str:
    """It is cut at a space, if there is one in the second half."""
    if len(caption) <= max_length:
        return caption
    space = caption.rfind(" ", max_length // 2, max_length + 1)
    return caption[: space if space > 0 else max_length]


def split_score(image: str, group: str | None) -> int:
    """An image is held out if this is below `eval_fraction * RANKS`. There is no seed."""
    return int(image[:15], 16) if group is None else rank(group)
