"""Versions and comparisons as tables, for the terminal and for a run's page."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from infra import markup
from tasks.artifacts.versions import Standing
from tasks.metrics import METRICS, format_metric, worth_showing

Table = list[list[str]]
"""Rows of text, the headings first."""

_LISTED = ("image_loss", "caption_gain", "psnr", "frechet_distance", "clip_score", "likeness")
_COMPARED = (*_LISTED, "caption_word_f1", "upscale_psnr", "edge_f1")


def versions_text(versions: Sequence[Standing], with_reasons: bool) -> str:
    names = [" @".join([each.version.uri, *each.aliases]) for each in versions]
    facts = [["Version", "Registered", "Decision"]] + [
        [name, f"{each.created.astimezone():%Y-%m-%d %H:%M}", each.decision or "-"]
        for name, each in zip(names, versions, strict=True)
    ]
    figures = _figures([each.metrics for each in versions], _LISTED)
    parts = [_aligned([a + b for a, b in zip(facts, figures, strict=True)])]
    if reasons := [f"{v.version.uri}: {v.reason}" for v in versions if with_reasons and v.reason]:
        parts.append("\n".join(reasons))
    return "\n\n".join(parts)


def comparison_text(result: Mapping[str, Any]) -> str:
    return "\n\n".join(_parts(result, _aligned, str))


def comparison_report(result: Mapping[str, Any]) -> str:
    return "\n\n".join(["# Comparison", *_parts(result, _markdown, markup.text)])


def _parts(
    result: Mapping[str, Any], table: Callable[[Table], str], text: Callable[[str], str]
) -> list[str]:
    labels = [each["label"] for each in result["models"]]
    data = result["data"]
    figures = _figures([each["metrics"] for each in result["models"]], _COMPARED)
    failures = [f"{r['label']} failed. {r['error']}" for r in result.get("runs", ()) if r["error"]]
    sources = [data["source"]] if isinstance(data["source"], str) else data["source"]
    names = ", ".join(each if isinstance(each, str) else each["name"] for each in sources)
    parts = [
        text(f"On {data['images']:,} held-out images of {names}:"),
        table([[label, *row] for label, row in zip(["Model", *labels], figures, strict=True)]),
        *map(text, [*result["findings"], *result["notes"], *failures]),
    ]
    if "runs" not in result:  # A sweep's labels are its settings.
        rows = [[key, *map(_value, values)] for key, values in result["settings"].items()]
        same = "No setting is known to differ."
        parts.append(table([["Setting", *labels], *rows]) if rows else same)
    return [*parts, text(f"The samples are side by side in {result['sheet']}")]


def _figures(models: Sequence[Mapping[str, float]], names: Sequence[str]) -> Table:
    """Make a column for each of the metrics that any model has."""
    models = [worth_showing(each) for each in models]
    names = [name for name in names if any(name in each for each in models)]
    rows = [[format_metric(each[n]) if n in each else "-" for n in names] for each in models]
    return [[METRICS[name][0] for name in names], *rows]


def _value(value: Any) -> str:
    """Write a setting's value as `--set` takes it."""
    is_whole = isinstance(value, float) and value.is_integer()
    return value if isinstance(value, str) else json.dumps(int(value) if is_whole else value)


def _aligned(table: Table) -> str:
    """Pad the columns. Lines are never cut, so that a URI can be copied and a line piped."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _markdown(table: Table) -> str:
    headings, *rows = ("| " + " | ".join(map(markup.text, row)) + " |" for row in table)
    return "\n".join([headings, "|" + "---|" * len(table[0]), *rows])
