"""The Markdown report on a pipeline run's page."""

from collections.abc import Mapping
from typing import Any

from infra.progress import clock
from tasks.evaluation.metrics.junk import junk_warning, lesser_warnings
from tasks.jobs.stage_tasks import status_in_words
from tasks.metrics import metrics_heading
from tasks.reporting.markdown import code, join, metrics_table, section, table, text
from tasks.stages.register.task import no_champion_yet


def run_report(name: str, result: Mapping[str, Any]) -> str:
    stages = result["stages"]
    metrics = {key: value for stage in stages.values() for key, value in stage["metrics"].items()}
    warning = "evaluate" in stages and junk_warning(metrics)
    rows = [
        (stage, status_in_words(stage, each["status"], each["metrics"]), clock(each["seconds"]))
        for stage, each in stages.items()
    ]
    outputs = "\n".join(f"- {stage}: {code(each['uri'])}" for stage, each in stages.items())
    return join(
        f"# {code(name)}",
        _decision(result) if result["model"] else None,
        f"**Warning.** {warning}" if warning else None,
        *(f"**Warning.** {each}" for each in lesser_warnings(metrics)),
        section(metrics_heading(metrics), metrics_table(metrics)),
        section("Stages", table(["Stage", "Status", "Time"], [(code(s), *r) for s, *r in rows])),
        section("Outputs", outputs),
    )


def _decision(result: Mapping[str, Any]) -> str:
    model = result["model"]
    standing = "is now" if result["promoted"] else "is still"
    standing = standing if result["champion"] == model else "is not"
    return join(
        f"`{model}` **{standing} the champion**. {text(result['reason'])}",
        None if result["champion"] else no_champion_yet(model),
        "To draw with it:",
        f'```sh\ntessera generate {model} "a prompt"\n```',
    )
