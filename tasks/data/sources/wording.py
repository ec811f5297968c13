"""Telling from a text alone whether it is a caption, and whether its lines are one or several."""

import itertools
import re
from typing import Any

from tasks.data.sources.base import IMAGE_NAME, IMAGE_SUFFIXES

_NUMBER = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", re.IGNORECASE)
_THREE_WORDS = re.compile(r"[^\W\d],? [^\W\d]+,? [^\W\d]")
_SEPARATORS = re.compile(r"[\s,;:\[\]()]+")
# A file's name or an address, or what a camera or a phone calls an image.
_FILE_NAME = re.compile(
    rf"(?=\S+$)({IMAGE_NAME}|.*\.(txt|json|xml)|https?://.*)"
    r"|_?(IMG|DSC[FN]?|PXL|DJI|GOPR|SAM|MG|P)[-_ ]?\d{4}[-_\d]*(\.\w+)?",
    re.IGNORECASE,
)
# Where a drawing tool's prompt ends, and its negative prompt or its sampler's settings begin.
_SETTINGS = re.compile(
    r"^\s*(negative[ _]prompt ?:|(steps|seed|cfg scale) ?: ?-?[\d.]+ *(,|\r?$))"
    r"|\b(?-i:Negative prompt: .*)?(?-i:Steps: \d+, Sampler: )",
    re.IGNORECASE | re.MULTILINE,
)
_TOOL_MARKUP = re.compile(r"\A\s*(parameters\s+|(positive )?prompt ?:)|<(lora|lyco):[^>]*>", re.I)
# Brackets, a heading or an item of a list.
_STRUCTURE = re.compile(r"^\s*([{\[#*•-]|\d+[.)] |[A-Z][\w ]{,24}:(\s|$))", re.MULTILINE)
_UNFINISHED = re.compile(
    r"([,:;{\u3001\uff0c]|\b(a|an|the|of|and|or|with|in|at|to|its|is|are|beside|under|from|by))$"
)
_REFERS_BACK = re.compile(r"(Its?|They|Their|He|His|She|Her|And|But|Also|Overall|Behind)\b")
_ADDS_A_PART = re.compile(r"(The|There|In the|On the|To the|At the)\b")
_BEGINS_A_PHRASE = re.compile(r"(an?|the|some|this|there|one|two|three|four|several|many)\b")
_SENTENCE_END = tuple('.!?\u3002\uff01\uff1f"”')


def is_caption(text: str, is_declared: bool = False) -> bool:
    """Return whether a text is more than numbers, boxes or a file's name.

    With `is_declared`, the text lies where only captions do. It may then be a single number, such
    as a year, or end in a file's name.
    """
    text = text.strip()
    if not is_declared and text[-5:].lower().endswith(IMAGE_SUFFIXES):
        return False
    if _THREE_WORDS.search(text):  # Most are decided here.
        return True
    if not text or _FILE_NAME.fullmatch(text) or is_boxes(text):
        return False
    tokens = _tokens(text)
    if tokens and all(map(_NUMBER.fullmatch, tokens)):
        return is_declared and len(tokens) == 1
    return True


def is_boxes(text: str) -> bool:
    """Return whether every line is mostly numbers, as a detector's annotations are."""
    if _THREE_WORDS.search(text):
        return False
    lines = [_tokens(line) for line in text.splitlines() if line.strip()]
    counts = ((len(list(filter(_NUMBER.fullmatch, line))), len(line)) for line in lines)
    return bool(lines) and all(numbers >= max(4, 0.75 * length) for numbers, length in counts)


def is_phrase(value: Any) -> bool:
    """Return whether a value of unknown meaning reads like a caption, and not like a name."""
    if isinstance(value, list):
        return any(map(is_phrase, value[:1]))
    if not isinstance(value, str) or value.startswith(("{", "[")) or not is_caption(value):
        return False
    words = value.split()
    has_an_article = len(words) > 1 and words[0].lower() in ("a", "an", "the")
    num_plain_words = sum(word.strip(".,").isalpha() and word.islower() for word in words)
    is_unspaced_script = len(re.findall(r"[\u3040-\u9fff]", value)) >= 6
    return has_an_article or (len(words) >= 3 and num_plain_words >= 2) or is_unspaced_script


def without_settings(text: str) -> str:
    """Return only the prompt of a text in which a drawing tool has also put its settings."""
    settings = _SETTINGS.search(text) if ":" in text else None
    return _TOOL_MARKUP.sub("", text[: settings.start()]).strip() if settings else text


def is_prose(text: str) -> bool:
    """Return whether a text's lines belong together, and are not each a caption of the image."""
    if _STRUCTURE.search(text):
        return True
    lines = [line.strip() for line in text.split("\n")]
    written = [(number, line) for number, line in enumerate(lines) if line]
    votes = [
        _continues(before, line, after_a_gap=number > last_number + 1)
        for (last_number, before), (number, line) in itertools.pairwise(written)
    ]
    return 2 * sum(votes) >= len(votes)


def _continues(before: str, line: str, after_a_gap: bool) -> bool:
    """Return whether a line goes on from the one before it."""
    if _UNFINISHED.search(before) or _REFERS_BACK.match(line):
        return True
    if not before.endswith(_SENTENCE_END):  # Then it may have been wrapped.
        return before[0].isupper() and line[0].islower() and not _BEGINS_A_PHRASE.match(line)
    # Alternatives name the same things, and the next sentence of a description names others.
    shared = set(re.findall(r"\w{4,}", before.lower())) & set(re.findall(r"\w{4,}", line.lower()))
    return after_a_gap or bool(_ADDS_A_PART.match(line) and len(shared) < 2)


def _tokens(text: str) -> list[str]:
    return [each for each in _SEPARATORS.split(text) if each]
