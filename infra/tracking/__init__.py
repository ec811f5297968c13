"""MLflow runs: in SQLite under `TESSERA_HOME`, or on the server at `MLFLOW_TRACKING_URI`."""

import contextlib
import contextvars
import functools
import importlib
import io
import logging
import math
import os
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from filelock import FileLock

from infra import storage
from infra.errors import InterruptedRunError, UserError, import_extra
from infra.progress import console
from infra.runtime import liveness, telemetry
from infra.services import addresses
from infra.storage.manifest import digest
from infra.tracking.moved_home import follow_home
from infra.tracking.paging import all_pages
from infra.tracking.serving_guard import guard_old_versions

if TYPE_CHECKING:
    from mlflow import MlflowClient

KEY_TAG = "tessera.key"
SCORING_TAG = "tessera.scoring"
RECIPE_TAG = "tessera.recipe"
_NAME_TAG = "tessera.name"
_PROCESS_TAG = "tessera.process"
_DESCRIPTION_TAG = "mlflow.note.content"
_MAX_DESCRIPTION_LENGTH = 5000
_MAX_PARAMETER_LENGTH = 6000
_is_only_reading = contextvars.ContextVar("is_only_reading", default=False)


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or _embedded_uri()


def is_database(uri: str) -> bool:
    """Tell whether MLflow's client would open this URI itself, and not ask a server."""
    return uri.startswith(("sqlite:", "postgresql"))


def without_password(url: str) -> str:
    parts = urlsplit(url)
    return url.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1)


def registry_mark() -> str:
    """Return a name for the registry if it lies apart from the runs, and otherwise "".

    The same runs may then have versions in several registries, of which only one is in sight.
    """
    uri = without_password(os.environ.get("MLFLOW_REGISTRY_URI") or tracking_uri())
    return "" if uri == without_password(tracking_uri()) else digest(uri)


def check_registry() -> None:
    """Refuse a registry that would fail only after training has been paid for."""
    has_own_uri = os.environ.get("MLFLOW_REGISTRY_URI")
    variable = "MLFLOW_REGISTRY_URI" if has_own_uri else "MLFLOW_TRACKING_URI"
    uri = os.environ.get(variable, "")
    if uri.startswith("databricks"):
        raise UserError(
            f"{variable}={uri} puts the model registry on Databricks, whose registries lack the "
            "aliases or the search by tag that promotion needs. Name an open-source MLflow server "
            "or a PostgreSQL database there, or unset it to use the registry in TESSERA_HOME."
        )


def _embedded_database() -> Path:
    return storage.home() / "mlflow.db"


def _embedded_uri() -> str:
    return f"sqlite:///{_embedded_database()}"


def client() -> "MlflowClient":
    """Return this process's client for the configured MLflow."""
    check_registry()
    return _connect(tracking_uri()) if _is_only_reading.get() else _client(tracking_uri())


def exists() -> bool:
    """Tell whether there is a registry yet. Asking for a client would create the embedded one."""
    return tracking_uri() != _embedded_uri() or _embedded_database().exists()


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
    """Return the lock to hold while looking for something in MLflow in order to create it."""
    return FileLock(storage.home() / "mlflow.lock", is_singleton=True)


@functools.cache
def _client(uri: str) -> "MlflowClient":
    """Open the registry, after creating it or bringing an older one up to date."""
    _configure_mlflow()
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with lock():
        if uri == _embedded_uri():
            database = _embedded_database()
            if not database.exists():
                # Made aside, since a database whose creation was cut short can never be opened.
                with storage.replacing(database) as temporary:
                    artifacts = (storage.home() / "artifacts").as_uri()
                    SqlAlchemyStore(f"sqlite:///{temporary}", artifacts).engine.dispose()
            follow_home(database)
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


@contextlib.contextmanager
def naming_an_outage() -> Iterator[None]:
    """Raise `InterruptedRunError` if the MLflow server does not answer in this block."""
    try:
        yield
    except Exception as error:
        if str(error).startswith("API request to"):  # How the client says that it got no answer.
            raise InterruptedRunError(f"The MLflow registry does not answer. {error}") from error
        raise


def or_none(get: Callable[[], Any]) -> Any:
    """Return what `get` fetches from MLflow, or None if there is no such thing."""
    from mlflow.exceptions import MlflowException

    try:
        with naming_an_outage():
            return get()
    except MlflowException as error:
        # A missing alias is reported as an invalid parameter.
        if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            return None
        raise


def find_run(run_id: str) -> Any:
    """Return MLflow's record of a run, or None if it has none."""
    return or_none(lambda: client().get_run(run_id))


@dataclass(frozen=True)
class Run:
    """An MLflow run. Logging the same thing again, as a resumed flow does, adds nothing."""

    id: str

    def _stored(self) -> Any:
        """Fetch the run as MLflow has it now."""
        return client().get_run(self.id)

    def metrics(self, prefix: str, values: Mapping[str, float]) -> None:
        """Log the values that have changed, each as PREFIX/NAME."""
        logged = self._stored().data.metrics
        new = {name: v for name, v in values.items() if logged.get(f"{prefix}/{name}") != v}
        self._log(prefix, [new | {"step": 0}])

    def tag(self, name: str, value: str, replace: bool = True) -> None:
        if replace or name not in self._stored().data.tags:
            client().set_tag(self.id, name, value)

    def entitle(self, name: str, parts: Mapping[str, Any], is_final: bool) -> None:
        """Name the run, and tag it with the parts of that name.

        A title that has a version gives way only to a final one. A name that a person gave stays.
        """
        run = self._stored()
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
        """Add a flow run's page to the description, which lists them all while there is room."""
        self.tag("tessera.prefect", url)
        before = self._stored().data.tags.get(_DESCRIPTION_TAG, "")
        started = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
        text = f"{before}\n\n[Logs in Prefect, from {started}]({url})".lstrip()
        if url not in before and len(text) <= _MAX_DESCRIPTION_LENGTH:
            self.tag(_DESCRIPTION_TAG, text)

    def page(self, file: str = "") -> str:
        """Return the address of the run in MLflow's UI, or that of one of its files."""
        uri = tracking_uri()
        server = without_password(uri) if uri.startswith("http") else addresses.pages("mlflow")
        view = "workflowType=machine_learning"  # The default has no registry in its menu.
        path = f"experiments/{self._stored().info.experiment_id}/runs/{self.id}"
        if file:
            path += f"/artifacts/{file}"
        return f"{server.rstrip('/')}/#/{path}?{view}"

    def add(self, prefix: str, name: str, amount: float) -> None:
        """Add `amount` to a metric that is a total over all attempts."""
        total = self._stored().data.metrics.get(f"{prefix}/{name}", 0.0) + amount
        self._log(prefix, [{name: total, "step": 0}])

    def curves(self, prefix: str, points: Sequence[Mapping[str, float]]) -> None:
        """Log those points, each with a `step`, that come after the last one logged."""
        tag = f"tessera.logged.{prefix}"
        last = int(self._stored().data.tags.get(tag, -1))
        if new := [point for point in points if point["step"] > last]:
            self._log(prefix, new)
            client().set_tag(self.id, tag, new[-1]["step"])

    def file(self, folder: str, name: str, content: bytes) -> None:
        """Store `content` among the run's artifacts, as FOLDER/NAME."""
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
    """Yield the run for `key`, new or continued, and record how the block ends.

    Nested parameters are logged under dotted names. A new experiment keeps its files in a folder of
    its own under `artifacts`.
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
    mlflow.set_tag(run.info.run_id, _PROCESS_TAG, liveness.own_token())
    mlflow.update_run(run.info.run_id, "RUNNING")
    status = "KILLED"
    try:
        yield Run(run.info.run_id)
        status = "FINISHED"
    except Exception:
        status = "FAILED"
        raise
    finally:
        with contextlib.suppress(MlflowException):
            _end(run.info.run_id, status)


def end_lost_runs(dead_tokens: Collection[str]) -> None:
    """End the runs that were left running by the processes with these tokens."""
    mlflow = client()
    experiments = [each.experiment_id for each in all_pages(mlflow.search_experiments)]
    search = functools.partial(mlflow.search_runs, experiments, "attributes.status = 'RUNNING'")
    for run in list(all_pages(search)):
        tags = run.data.tags
        if tags.get(_PROCESS_TAG) not in dead_tokens:
            continue
        if title := tags.get(_NAME_TAG):
            outcome = tags.get("tessera.outcome", "")
            name = f"{title.removesuffix(outcome).strip()} crashed"
            Run(run.info.run_id).entitle(name, {"outcome": "crashed"}, is_final=False)
        _end(run.info.run_id, "KILLED")


def _end(run_id: str, status: str) -> None:
    # The client would print links to stdout, which is for results.
    with contextlib.redirect_stdout(io.StringIO()):
        client().set_terminated(run_id, status)


def _experiment_id(name: str, artifacts: str | None) -> str:
    experiment = client().get_experiment_by_name(name)
    if experiment is None:
        if not artifacts and is_database(tracking_uri()):  # MLflow would use the working folder.
            artifacts = str(storage.home() / "artifacts")
        if not artifacts:
            return client().create_experiment(name)
        folder = storage.join(storage.absolute(artifacts), name)
        # fsspec has two names for each of these schemes, and MLflow knows one.
        folder = folder.replace("gcs://", "gs://", 1).replace("s3a://", "s3://", 1)
        location = Path(folder).as_uri() if storage.is_local(folder) else folder
        return client().create_experiment(name, location)
    if experiment.lifecycle_stage == "deleted":  # Its name cannot be used by a new one.
        client().restore_experiment(experiment.experiment_id)
    return experiment.experiment_id


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
