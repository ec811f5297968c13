"""The page of commands, which has what `--help` says of each."""

import inspect
import typing
from collections.abc import Iterator
from typing import Any

import typer

from flows.cli import app

_INTRODUCTION = """\
# Commands

`--set KEY=VALUE` changes one [setting](settings.md), and may be repeated. `--json` prints the
result as one JSON object. Progress and logs go to stderr, and a mistake in what you gave ends a
command with status 2. `make docs` writes this page from the code.
"""
_COMMON = ("--set", "--json")
"""The options that the introduction explains."""


def commands() -> dict[str, Any]:
    """Return every command by the words that follow `tessera`, such as "models list"."""
    return dict(_leaves(typer.main.get_command(app), []))


def commands_page() -> str:
    lines = [_INTRODUCTION]
    explained_by: dict[str, str] = {}
    for name, command in commands().items():
        arguments = [_label(each) for each in command.params if _is_argument(each)]
        common = [f"[{each.opts[0]}]" for each in command.params if each.opts[0] in _COMMON]
        usage = " ".join(["tessera", name, *arguments, *common])
        lines.append(f"- **`{usage}`** {_one_line(command.help)}")
        lines.extend(f"  - {entry}" for entry in _entries(name, command, explained_by))
    return "\n".join(lines) + "\n"


def _entries(name: str, command: Any, explained_by: dict[str, str]) -> Iterator[str]:
    """Explain a command's parameters, and refer to an earlier command for those that it shares.

    `explained_by` names the first command that had each entry, and gains this command's.
    """
    shared: dict[str, list[str]] = {}
    for parameter in command.params:
        if parameter.opts[0] in _COMMON or (_is_argument(parameter) and not parameter.help):
            continue
        entry = _entry(command, parameter)
        first = explained_by.setdefault(entry, name)
        if first == name:
            yield entry
        elif not _is_argument(parameter):
            shared.setdefault(first, []).append(f"`{parameter.opts[0]}`")
    if shared:
        yield " ".join(f"As for `{first}`: {', '.join(flags)}." for first, flags in shared.items())


def _leaves(command: Any, words: list[str]) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield " ".join(words), command
        return
    for word, child in command.commands.items():
        yield from _leaves(child, [*words, word])


def _is_argument(parameter: Any) -> bool:
    return parameter.param_type_name == "argument"


def _label(parameter: Any) -> str:
    """Return an argument or an option as it is typed."""
    if not _is_argument(parameter):
        return f"{', '.join(parameter.opts)} {parameter.metavar or ''}".strip()
    name = parameter.name.upper()
    return parameter.metavar or (name if parameter.required else f"[{name}]")


def _entry(command: Any, parameter: Any) -> str:
    sentences = [f"`{_label(parameter)}`: {_one_line(parameter.help)}"]
    annotation = inspect.signature(command.callback).parameters[parameter.name].annotation
    if choices := _choices(annotation):
        sentences.append(f"One of {', '.join(f'`{choice}`' for choice in choices)}.")
    if parameter.required and not _is_argument(parameter):
        sentences.append("Required.")
    elif parameter.default is not False and parameter.default not in (None, ""):
        sentences.append(f"Default: `{parameter.default}`.")
    return " ".join(sentences)


def _choices(annotation: Any) -> list[Any]:
    """Find the values of a `Literal`, which may be optional or annotated."""
    parts = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return list(parts)
    return [choice for part in parts for choice in _choices(part)]


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split())
