"""Parsing the YAML and JSON that hold settings.

YAML gives only the structure. Every scalar stays text, which `flows.config.values` reads.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import yaml

from flows.config.limits import MAX_DEPTH, check_depth, check_yaml
from infra import storage
from infra.errors import UserError

MAX_BYTES = 2**22

_JSON_STRING_OR_BRACKET = re.compile(r'"(?:\\.|[^"\\])*+"?|([\[{])|([\]}])')
_JSON_SURROGATE_PAIR = re.compile(r"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}", re.IGNORECASE)

# PyYAML's wheels have libyaml, which also takes tabs between words and JSON that tabs indent.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_PLAIN_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)")
_SINGLE_QUOTES = "Put text in single quotes if it has any of : # , * & ! { } [ ] or \\."

_COMMENT_LIKE_TEXT = re.compile(r" #[0-9{]")  # As in `a cat #1` or `item #{id}`.
_CURLY_QUOTES = re.compile(r"[\u201c\u201e\u2018](.*[\u201c\u201d\u2019]|[^\u201c\u201d\u2019]*)")
_DRIVE_AND_ESCAPE = re.compile(r'"[A-Za-z]:\\[^\\]')  # As in "C:\new", which holds a line break.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")  # As in "\bcat\b".


@dataclass(frozen=True, repr=False)
class Scalar:
    """One value, as it was written."""

    text: str
    place: str = ""
    """Where it is in a file, such as "run.yaml, line 3". An override has no place."""
    is_quoted: bool = False
    spans_lines: bool = False
    doubt: str = ""
    """Why `text` may not be what its writer meant, if it may not."""

    @property
    def is_null(self) -> bool:
        return not self.is_quoted and self.text in ("", "~", "null", "Null", "NULL")

    def __repr__(self) -> str:
        return repr(self.text)


class Group(dict[str, Any]):
    """A mapping that knows where it and its keys were written."""

    def __init__(self, place: str) -> None:
        super().__init__()
        self.place = place
        self.lines: dict[str, int] = {}


class Entries(list[Any]):
    """A list that knows where it was written."""

    def __init__(self, place: str) -> None:
        super().__init__()
        self.place = place


Parsed = Scalar | Group | Entries


def read_file(url: str) -> bytes:
    """Read a config file. One that is too large is refused unread, since it is likely data."""
    fs, path = storage.filesystem(url)
    if (fs.size(path) or 0) > MAX_BYTES:
        raise UserError(
            f"{url} is over {MAX_BYTES // 2**20} MiB, which is too large for a config file. Data "
            "are given with --data."
        )
    return storage.read_bytes(url)


def load_yaml(content: str, where: str, is_file: bool = True) -> Parsed:
    """Parse YAML, which error messages call `where`. Those about a file also name the line."""
    if content.lstrip().startswith("{"):
        # JSON writes an emoji as two escapes, which YAML does not join.
        content = _JSON_SURROGATE_PAIR.sub(lambda pair: json.loads(f'"{pair[0]}"'), content)
    document = _Document(where, re.split("\r\n|[\r\n\x85\u2028\u2029]", content), is_file)
    try:
        check_yaml(yaml.parse(content, _LOADER), where)
        root = yaml.compose(content, _LOADER)
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, and has its own limit.
            check_depth(MAX_DEPTH + 1, where)
        raise document.explain(error) from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise UserError(f"{where} is not valid YAML: {error}") from None
    return Scalar("") if root is None else document.value(root)


def load_json(text: str, where: str) -> Any:
    """Parse JSON, which error messages call `where`."""
    depth = 0
    for opening, closing in _JSON_STRING_OR_BRACKET.findall(text):
        depth += len(opening) - len(closing)
        check_depth(depth, where)
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise UserError(f"{where} is not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{name} is given twice. Keep one of them.")
    return dict(pairs)


@dataclass(frozen=True)
class _Document:
    """Turns YAML's nodes into scalars, lists and groups, with merge keys and dotted keys undone."""

    where: str
    lines: list[str]
    is_file: bool

    def value(self, node: yaml.Node) -> Parsed:
        place = self._place(node.start_mark.line + 1)
        if not _PLAIN_TAG.fullmatch(node.tag):
            raise UserError(f"{place}: YAML takes {node.tag} for a tag. {_SINGLE_QUOTES}")
        place = place if self.is_file else ""
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node, place)
        if isinstance(node, yaml.MappingNode):
            return self._group(node, place)
        entries = Entries(place)
        entries.extend(map(self.value, node.value))
        return entries

    def explain(self, error: yaml.MarkedYAMLError) -> UserError:
        """Turn the parser's error into one line that says where it is and what may mend it."""
        # The parser notices an open bracket or quote late, so name the line on which that began.
        is_open = re.search("flow|quoted|simple key", error.context or "")
        mark = error.context_mark if is_open else error.problem_mark
        index = min(mark.line if mark else 0, len(self.lines) - 1)
        problem = ", ".join(filter(None, [error.context, error.problem]))
        advice = _SINGLE_QUOTES
        if re.match(r"[ -]*\t", self.lines[index]):
            advice = "Indent with spaces, not tabs."
        elif any(":\xa0" in line for line in self.lines):
            advice = "A colon is followed by a non-breaking space. Type an ordinary one."
        return UserError(f"{self._place(index + 1)} is not valid YAML: {problem}. {advice}")

    def _place(self, line: int) -> str:
        return f"{self.where}, line {line}" if self.is_file else self.where

    def _scalar(self, node: yaml.ScalarNode, place: str) -> Scalar:
        from_start = self._text_after(node.start_mark)
        after_end = self._text_after(node.end_mark)
        text = node.value
        doubt = ""
        if node.style == '"':
            if _DRIVE_AND_ESCAPE.match(from_start) or _CONTROL_CHARACTER.search(text):
                doubt = "In double quotes a backslash begins an escape. Use single quotes."
        elif not node.style and _COMMENT_LIKE_TEXT.match(after_end):
            doubt = (
                f"YAML takes {after_end.strip()!r} for a comment. Put the whole text in quotes, "
                "or a space after the #."
            )
        elif not node.style and _CURLY_QUOTES.fullmatch(text):
            doubt = "Curly quotes do not quote. Use straight ones, in their place or around them."
        is_quoted = bool(node.style) or from_start.startswith("!!str")
        spans_lines = node.start_mark.line != node.end_mark.line
        return Scalar(text, place, is_quoted, spans_lines, doubt)

    def _text_after(self, mark: Any) -> str:
        """Return the start of what follows a mark on its line, which in JSON may be megabytes."""
        line = self.lines[mark.line] if mark.line < len(self.lines) else ""
        return line[mark.column : mark.column + 80]

    def _group(self, node: yaml.MappingNode, place: str) -> Group:
        group = Group(place)
        merged: list[Group] = []  # Those of `<<`, from the weakest to the strongest.
        dotted = []
        for key, child in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{self._place(line)}: A key should be a name. {_SINGLE_QUOTES}")
            value = self.value(child)
            if key.value == "<<":
                merged += self._groups_to_merge(value, line)
            elif "." in key.value:
                dotted.append((key.value, value, line))
            elif key.value in group:
                raise self._repeated(key.value, group.lines[key.value], line)
            else:
                group[key.value] = value
                group.lines[key.value] = line
        for other in reversed(merged):
            group.update({name: value for name, value in other.items() if name not in group})
            group.lines = other.lines | group.lines
        for name, value, line in dotted:
            check_depth(name.count("."), self._place(line))
            self._add(group, name.split("."), value, line, name)
        return group

    def _groups_to_merge(self, value: Parsed, line: int) -> list[Group]:
        groups = value[::-1] if isinstance(value, Entries) else [value]
        if not all(isinstance(each, Group) for each in groups):
            place = self._place(line)
            raise UserError(f"{place}: << takes an alias of settings, as in <<: *train.")
        return [each for each in groups if isinstance(each, Group)]

    def _add(self, group: Group, names: list[str], value: Parsed, line: int, key: str) -> None:
        """Put the value of the dotted `key` into `group`, at the path that `names` gives."""
        name, *inner = names
        if inner:
            nested = Group(value.place)
            self._add(nested, inner, value, line, key)
            value = nested
        present = group.get(name)
        is_empty_heading = isinstance(present, Scalar) and not present.text
        if present is None or (isinstance(value, Group) and is_empty_heading):
            group[name] = value
            group.lines[name] = line
        elif isinstance(value, Group) and isinstance(present, Group):
            for each in value:
                self._add(present, [each], value[each], value.lines[each], key)
        else:
            raise self._repeated(key, group.lines[name], line)

    def _repeated(self, key: str, line: int, other_line: int) -> UserError:
        lines = sorted({line, other_line})
        numbers = f"lines {lines[0]} and {lines[1]}" if lines[1:] else f"line {line}"
        on_lines = f", on {numbers}" if self.is_file else ""
        return UserError(f"{self.where} gives {key} twice{on_lines}. Keep one, or join the two.")
