"""MLflow runs: in SQLite under `TESSERA_HOME`, or on the server at `MLFLOW_TRACKING_URI`."""

import contextlib
import contextvars
import functools
import importlib
import io
import logging
import math
import os
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from filelock import FileLock

from infra import storage
from infra.errors import InterruptedRunError, UserError, import_extra
from infra.progress import console
from infra.runtime import telemetry
from infra.services import embedded
from infra.tracking.serving_guard import guard_old_versions

if TYPE_CHECKING:
    from mlflow import MlflowClient

KEY_TAG = "tessera.key"
SCORING_TAG = "tessera.scoring"
RECIPE_TAG = "tessera.recipe"
_NAME_TAG = "tessera.name"
_DESCRIPTION_TAG = "mlflow.note.content"
_MAX_DESCRIPTION_LENGTH = 5000
_MAX_PARAMETER_LENGTH = 6000
_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
    ("model_version_tags", "value"),
)
_is_only_reading = contextvars.ContextVar("is_only_reading", default=False)


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or _embedded_uri()


def is_database(uri: str) -> bool:
    """Rather than a server."""
    return uri.startswith(("sqlite:", "postgresql"))


def without_password(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def check_registry() -> None:
    """Refuse a registry that would fail only after training has been paid for."""
    variable = f"MLFLOW_{'REGISTRY' if os.environ.get('MLFLOW_REGISTRY_URI') else 'TRACKING'}_URI"
    if (uri := os.environ.get(variable, "")).startswith("databricks"):
        raise UserError(
            f"{variable}={uri} puts the model registry on Databricks, whose registries lack the "
            "aliases or the search by tag that promotion needs. Name an open-source MLflow server "
            "or a PostgreSQL database there, or unset it to use the registry in TESSERA_HOME."
        )


def _embedded_uri() -> str:
    return f"sqlite:///{storage.home() / 'mlflow.db'}"


def client() -> "MlflowClient":
    check_registry()
    return _connect(tracking_uri()) if _is_only_reading.get() else _client(tracking_uri())


def exists() -> bool:
    """Tell whether there is a registry yet. Asking for a client would create the embedded one."""
    return tracking_uri() != _embedded_uri() or (storage.home() / "mlflow.db").exists()


@contextlib.contextmanager
def only_reading() -> Iterator[None]:
    """In this block, open a registry that exists without writing anything, as a full disk needs.

    Its paths are then as they were stored, even if the home has been moved since.
    """
    before = _is_only_reading.set(True)
    try:
        yield
    finally:
        _is_only_reading.reset(before)


def lock() -> FileLock:
    """Held by whoever on this machine looks for something in MLflow in order to create it."""
    return FileLock(storage.home() / "mlflow.lock", is_singleton=True)


@functools.cache
def _client(uri: str) -> "MlflowClient":
    """Open the registry, after creating it or bringing what an older release left up to date."""
    _configure_mlflow()
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with lock():
        database = storage.home() / "mlflow.db"
        if uri == _embedded_uri() and not database.exists():
            # Made aside, since a database whose creation was cut short can never be opened.
            with storage.replacing(database) as temporary:
                artifacts = (storage.home() / "artifacts").as_uri()
                SqlAlchemyStore(f"sqlite:///{temporary}", artifacts).engine.dispose()
        if uri == _embedded_uri():
            _follow_home(database)
        opened = _connect(uri)
        # Opening a client must not wait for a server or a bucket. A run sees to those.
        if is_database(uri) and is_database(os.environ.get("MLFLOW_REGISTRY_URI") or uri):
            warn = functools.partial(console.print, style="yellow")
            guard_old_versions(opened, warn)
        return opened


def _connect(uri: str) -> "MlflowClient":
    _configure_mlflow()
    from mlflow import MlflowClient

    from infra.tracking.server_login import log_in_if_ours

    if uri.startswith(("postgresql:", "postgresql+psycopg:")):
        import_extra("psycopg", "postgres")
    registry_uri = os.environ.get("MLFLOW_REGISTRY_URI") or uri
    for each in {uri, registry_uri}:
        log_in_if_ours(each)
    return MlflowClient(uri, registry_uri)


def _configure_mlflow() -> None:
    telemetry.switch_off()
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")  # Its own 7 take minutes.
    importlib.import_module("mlflow")  # This sets the level of its logger, so it comes first.
    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.WARNING)


def _follow_home(file: Path) -> None:
    """MLflow stores absolute paths. Those into a home that was moved or copied now lead here.

    The default experiment, which is made with the database, tells where the home used to be.
    """
    home = storage.home()
    with contextlib.closing(sqlite3.connect(file, timeout=60)) as database, database:
        query = "SELECT artifact_location FROM experiments WHERE experiment_id = 0"
        (location,) = database.execute(query).fetchone() or ("",)
        old_uri = location.removesuffix("/artifacts/0")
        if old_uri == location or not old_uri.startswith("file:"):  # Tessera did not make it.
            return
        old = Path(url2pathname(urlsplit(old_uri).path))
        if os.path.realpath(old) == os.path.realpath(home):
            return
        for table, column in _PATH_COLUMNS:
            for before, after in ((old_uri, home.as_uri()), (old, home)):
                database.execute(
                    f"UPDATE {table} SET {column} = :after || substr({column}, length(:before) + 1)"
                    f" WHERE substr({column}, 1, length(:before)) = :before",
                    {"before": f"{before}/", "after": f"{after}/"},
                )


@contextlib.contextmanager
def answering() -> Iterator[None]:
    """Tells a server that is away from a mistake of ours."""
    try:
        yield
    except Exception as error:
        if str(error).startswith("API request to"):  # How the client says that it got no answer.
            raise InterruptedRunError(f"The MLflow registry does not answer. {error}") from error
        raise


def or_none(get: Callable[[], Any]) -> Any:
    from mlflow.exceptions import MlflowException

    try:
        with answering():
            return get()
    except MlflowException as error:
        # A missing alias is reported as an invalid parameter.
        if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            return None
        raise


def has_run(run_id: str) -> bool:
    return or_none(lambda: client().get_run(run_id)) is not None


@dataclass(frozen=True)
class Run:
    """An MLflow run. Logging the same thing again, as a resumed flow does, adds nothing."""

    id: str

    def metrics(self, prefix: str, values: Mapping[str, float]) -> None:
        logged = client().get_run(self.id).data.metrics
        new = {name: v for name, v in values.items() if logged.get(f"{prefix}/{name}") != v}
        self._log(prefix, [new | {"step": 0}])

    def tag(self, name: str, value: str, replace: bool = True) -> None:
        if replace or name not in client().get_run(self.id).data.tags:
            client().set_tag(self.id, name, value)

    def entitle(self, name: str, parts: Mapping[str, Any], is_final: bool) -> None:
        """Name and tag it. A version's title gives way only to a final one, a person's to none."""
        run = client().get_run(self.id)
        tags = run.data.tags
        if "tessera.version" in tags and not is_final:
            return
        if name and tags.get(_NAME_TAG, run.info.run_name) == run.info.run_name:
            client().update_run(self.id, name=name)
            self.tag(_NAME_TAG, name)
        for part, value in parts.items():
            if value:
                self.tag(f"tessera.{part}", str(value))
            elif f"tessera.{part}" in tags:
                client().delete_tag(self.id, f"tessera.{part}")

    def link_to_prefect(self, url: str) -> None:
        """Its description lists each flow run that has worked on it, while there is room."""
        self.tag("tessera.prefect", url)
        before = client().get_run(self.id).data.tags.get(_DESCRIPTION_TAG, "")
        started = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
        text = f"{before}\n\n[Logs in Prefect, from {started}]({url})".lstrip()
        if url not in before and len(text) <= _MAX_DESCRIPTION_LENGTH:
            self.tag(_DESCRIPTION_TAG, text)

    def page(self, file: str = "") -> str:
        """Its address in MLflow's UI, or that of one of its files."""
        uri = tracking_uri()
        server = without_password(uri) if uri.startswith("http") else embedded.pages("mlflow")
        experiment = client().get_run(self.id).info.experiment_id
        view = "workflowType=machine_learning"  # The default has no registry in its menu.
        path = f"experiments/{experiment}/runs/{self.id}" + f"/artifacts/{file}" * bool(file)
        return f"{server.rstrip('/')}/#/{path}?{view}"

    def add(self, prefix: str, name: str, amount: float) -> None:
        """Raise a total that runs on over the attempts."""
        total = client().get_run(self.id).data.metrics.get(f"{prefix}/{name}", 0.0) + amount
        self._log(prefix, [{name: total, "step": 0}])

    def curves(self, prefix: str, points: Sequence[Mapping[str, float]]) -> None:
        """Log those points, each with a `step`, that come after the last one logged."""
        tag = f"tessera.logged.{prefix}"
        last = int(client().get_run(self.id).data.tags.get(tag, -1))
        if new := [point for point in points if point["step"] > last]:
            self._log(prefix, new)
            client().set_tag(self.id, tag, new[-1]["step"])

    def file(self, folder: str, name: str, content: bytes) -> None:
        with tempfile.TemporaryDirectory() as temporary:
            Path(temporary, name).write_bytes(content)
            client().log_artifact(self.id, str(Path(temporary, name)), folder or None)

    def file_names(self, folder: str) -> set[str]:
        return {Path(each.path).name for each in client().list_artifacts(self.id, folder)}

    def _log(self, prefix: str, points: Sequence[Mapping[str, float]]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [
            Metric(f"{prefix}/{name}", value, now, int(point["step"]))
            for point in points
            for name, value in point.items()
            if name != "step" and math.isfinite(value)
        ]
        client().log_batch(self.id, metrics)


@contextlib.contextmanager
def open_run(
    experiment: str, key: str, parameters: Mapping[str, Any], artifacts: str | None = None
) -> Iterator[Run]:
    """The run for `key`, new or continued. Nested parameters are logged under dotted names.

    A new experiment keeps its files in a folder of its own under `artifacts`.
    """
    from mlflow.entities import Param
    from mlflow.exceptions import MlflowException

    mlflow = client()
    with lock():
        experiment_id = _experiment_id(experiment, artifacts)
        found = mlflow.search_runs([experiment_id], f"tags.`{KEY_TAG}` = '{key}'", max_results=1)
        run = found[0] if found else mlflow.create_run(experiment_id, tags={KEY_TAG: key})
        if not run.data.params:
            flat = [Param(k, str(v)[:_MAX_PARAMETER_LENGTH]) for k, v in _flatten(parameters)]
            mlflow.log_batch(run.info.run_id, params=flat)
    mlflow.update_run(run.info.run_id, "RUNNING")
    status = "KILLED"
    try:
        yield Run(run.info.run_id)
        status = "FINISHED"
    except Exception:
        status = "FAILED"
        raise
    finally:
        # The client would print links to stdout, which is for results.
        with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(MlflowException):
            mlflow.set_terminated(run.info.run_id, status)


def _experiment_id(name: str, artifacts: str | None) -> str:
    experiment = client().get_experiment_by_name(name)
    if experiment is None:
        if not artifacts and is_database(tracking_uri()):  # MLflow would use the working folder.
            artifacts = str(storage.home() / "artifacts")
        place = artifacts and storage.join(storage.absolute(artifacts), name)
        place = Path(place).as_uri() if place and storage.is_local(place) else place
        return client().create_experiment(name, place)
    if experiment.lifecycle_stage == "deleted":  # Its name cannot be used by a new one.
        client().restore_experiment(experiment.experiment_id)
    return experiment.experiment_id


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
