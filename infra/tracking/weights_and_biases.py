"""Curves, images and figures for Weights & Biases, whose own variables set the mode and key."""

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from PIL import Image

from infra import storage
from infra.errors import import_extra
from infra.runtime import telemetry

_MAX_TAG_LENGTH = 64


class WandbRun:
    """A W&B run, with the names that MLflow has. A failure is reported once, and stops nothing."""

    def __init__(self, run: Any, warn: Callable[[str], None]) -> None:
        self._run = run
        self._warn = warn
        self._has_warned = False
        self._last_steps: dict[str, int] = {}

    def entitle(self, name: str, tags: Sequence[str], is_final: bool) -> None:
        """Name and tag the run, keeping a person's tags. A final title yields only to another."""
        with self._trying():
            summary = self._run.summary
            if summary.get("tessera/final") and not is_final:
                return
            self._run.name = name
            before = summary.get("tessera/tags", [])
            tags = [tag[:_MAX_TAG_LENGTH] for tag in tags]
            theirs = [tag for tag in self._run.tags or () if tag not in [*before, *tags]]
            self._run.tags = [*tags, *theirs]
            summary.update({"tessera/tags": tags, "tessera/final": is_final})

    def curves(self, prefix: str, points: Sequence[Mapping[str, float]]) -> None:
        with self._trying():
            for point in points:
                self._log(prefix, point)

    def preview(self, prefix: str, png: bytes, step: int) -> None:
        with self._trying():
            self._log(f"{prefix}_previews", {"step": step, "image": _image(png)})

    def results(
        self, prefix: str, metrics: Mapping[str, float], sheets: Mapping[str, bytes]
    ) -> None:
        """Record a stage's metrics, and those of its sheets of images that the run lacks."""
        with self._trying():
            summary = self._run.summary
            summary.update({f"{prefix}/{name}": value for name, value in metrics.items()})
            new_images = {
                f"{prefix}/{name}": _image(png)
                for name, png in sheets.items()
                if not summary.get(f"{prefix}/{name}")
            }
            if new_images:
                self._run.log(new_images)

    def finish(self, exit_code: int) -> None:
        with self._trying():
            self._run.finish(exit_code)

    def _log(self, prefix: str, point: Mapping[str, Any]) -> None:
        """Log a point on the step axis of its `prefix`, unless a resumed run has sent it before."""
        axis = f"{prefix}/step"
        if prefix not in self._last_steps:
            self._run.define_metric(f"{prefix}/*", step_metric=axis)
            self._last_steps[prefix] = self._run.summary.get(axis, -1)
        if point["step"] > self._last_steps[prefix]:
            self._run.log({f"{prefix}/{name}": value for name, value in point.items()})
            self._last_steps[prefix] = point["step"]

    @contextlib.contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever it is, training matters more.
            if not self._has_warned:
                self._warn(f"Weights & Biases cannot be written to. The run goes on. {error}")
            self._has_warned = True


def _image(png: bytes) -> Any:
    import wandb

    return wandb.Image(Image.open(io.BytesIO(png)))


@contextlib.contextmanager
def open_wandb_run(
    place: str,
    key: str,
    config: Mapping[str, Any],
    announce: Callable[[str], None],
    warn: Callable[[str], None],
) -> Iterator[WandbRun | None]:
    """Yield the run for `key` in `place`, or None if it cannot be opened.

    `place` is PROJECT or ENTITY/PROJECT. `announce` is given the run's address or its folder.
    """
    telemetry.switch_off()
    wandb = import_extra("wandb", "wandb")
    entity, _, project = place.rpartition("/")
    # The flow's machine is not the one that trains, so its hardware, code and output stay out.
    settings = wandb.Settings(
        silent=True,
        console="off",
        save_code=False,
        disable_git=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_disable_machine_info=True,
        x_save_requirements=False,
    )
    try:
        opened = wandb.init(
            entity=entity or None,
            project=project,
            id=key,
            resume="allow",
            reinit="create_new",
            dir=storage.home(),
            config=dict(config),
            settings=settings,
        )
    except wandb.Error as error:
        warn(f"Weights & Biases cannot be opened, so the run goes on without it. {error}")
        yield None
        return
    announce(opened.settings.sync_dir if opened.offline or opened.disabled else opened.url)
    run = WandbRun(opened, warn)
    exit_code = 1
    try:
        yield run
        exit_code = 0
    finally:
        run.finish(exit_code)
