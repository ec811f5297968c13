"""Reading the embedded registry with SQLite alone, since importing MLflow takes seconds."""

import contextlib
import sqlite3
from dataclasses import dataclass, field

from infra import storage, tracking

_VERSIONS = """
    SELECT name, version, creation_time, run_id FROM model_versions
    WHERE current_stage != 'Deleted_Internal'
"""
_TAGS = "SELECT name, version, key, value FROM model_version_tags"
_ALIASES = "SELECT name, version, alias FROM registered_model_aliases"
_PROMPT_TAG = "mlflow.prompt.is_prompt"


@dataclass(frozen=True)
class VersionRecord:
    """The part of MLflow's `ModelVersion` that a listing reads, under the same names."""

    name: str
    version: int
    creation_timestamp: int
    run_id: str | None
    tags: dict[str, str] = field(default_factory=dict)
    aliases: list[str] = field(default_factory=list)


def embedded_versions() -> list[VersionRecord] | None:
    """List every version. Return None if the registry is another, or has tables of another form."""
    file = storage.home() / "mlflow.db"
    if tracking.tracking_uri() != f"sqlite:///{file}" or tracking.registry_mark():
        return None
    try:
        with contextlib.closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as database:
            database.execute("BEGIN")  # All three queries then see the same moment.
            records = {row[:2]: VersionRecord(*row) for row in database.execute(_VERSIONS)}
            tags = database.execute(_TAGS).fetchall()
            aliases = database.execute(_ALIASES).fetchall()
    except sqlite3.Error:
        return None
    for name, number, key, value in tags:
        if record := records.get((name, number)):
            record.tags[key] = value
    for name, number, alias in aliases:
        if record := records.get((name, number)):
            record.aliases.append(alias)
    # MLflow keeps its prompts in the same tables.
    return [each for each in records.values() if each.tags.get(_PROMPT_TAG) != "true"]
