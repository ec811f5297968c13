"""Running a job from a flow."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

from filelock import FileLock, Timeout

from infra import storage
from infra.devices.compute import ComputeConfig, num_local_gpus
from infra.devices.mesh import MeshConfig
from infra.errors import InterruptedRunError
from infra.storage import integrity
from infra.storage.manifest import MANIFEST, Manifest, digest, stage_key
from infra.tracking.outbox import Outbox
from tasks.artifacts.outputs import find_intact
from tasks.jobs import exit_status
from tasks.jobs.job import TRAINED, Job, Spec
from tasks.jobs.relay import Relay
from tasks.jobs.targets import Target, create_target
from tasks.reporting import say, stage_progress, warn
from tasks.reporting.states import STOPS

if TYPE_CHECKING:
    from infra.tracking.weights_and_biases import WandbRun


@dataclass(frozen=True)
class Context:
    """What every stage after sharding is told about the run."""

    name: str
    root: str
    seed: int
    target: Target
    tracking: Outbox
    tensorboard: str | None = None
    wandb: "WandbRun | None" = None

    def job(
        self, spec: Spec, inputs: dict[str, str], settings: dict[str, Any], sources: dict[str, str]
    ) -> Job:
        """Describe a job of this run. Its key is made from `inputs`, `settings` and the seed."""
        settings = settings | {"seed": self.seed}
        config = asdict(spec) | {"seed": self.seed}
        key = stage_key(spec.KIND, spec.VERSION, inputs, settings)
        return Job(
            self.root, spec.KIND, key, inputs, settings, sources, config, self.target.compute
        )

    @contextlib.contextmanager
    def on_one_device_here(self) -> Iterator["Context"]:
        """Yield a context whose jobs run on a single device of this machine."""
        here = ComputeConfig(device="cpu" if self.target.compute.device == "cpu" else "auto")
        if self.target.compute == here and num_local_gpus() <= 1:
            yield self
            return
        target = create_target(replace(here, mesh=MeshConfig(1, 1, 1)), self.target.client)
        with contextlib.closing(target):
            yield replace(self, target=target)


def run_job(job: Job, label: str, context: Context) -> tuple[Manifest, bool]:
    """Return the job's output, and whether it had to be made. MLflow gets its metrics anyway."""
    with (
        _alone(job, label),
        contextlib.closing(
            Relay(job, context.tracking, context.tensorboard, context.wandb)
        ) as relay,
    ):
        output, ran = find_intact(job.output, warn)
        if output is None:
            relay.start()
            with _naming_the_checkpoint(job, label), stage_progress(label) as progress:
                how = context.target.run(job, lambda: relay.poll(progress))
            output = Manifest.find(job.output) or _fail(job, label, how)
            integrity.trust(output.files.values())
        relay.finish(output)
    return output, ran


@contextlib.contextmanager
def _naming_the_checkpoint(job: Job, label: str) -> Iterator[None]:
    """After a cancel or Ctrl-C, say what is kept."""
    try:
        yield
    except STOPS as stop:
        with contextlib.suppress(OSError):
            if step := _last_checkpoint(job):
                kept = f"The checkpoint at step {step:,} is kept, and the same run resumes from it."
            else:
                kept = "The stages before it are kept, and the same run goes on after them."
            sentence = f"{label} was stopped. {kept}"
            stop.add_note(sentence)  # It becomes the message of the run's state.
            warn(sentence)
        raise


def _last_checkpoint(job: Job) -> int | None:
    """Return the step of the job's newest whole checkpoint."""
    names = storage.list_names(job.url("checkpoints")) if job.kind in TRAINED else []
    whole = (name for name in names if storage.exists(job.url("checkpoints", name, MANIFEST)))
    return max((int(name.removeprefix("step-")) for name in whole), default=None)


@contextlib.contextmanager
def _alone(job: Job, label: str) -> Iterator[None]:
    """Make runs on this machine that need the same job take turns. The second finds it done."""
    lock = FileLock(storage.home() / "locks" / digest(job.output))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say(f"{label}: another run is doing the same. Waiting for it.")
        lock.acquire(poll_interval=0.5)
    try:
        yield
    finally:
        lock.release()


def _fail(job: Job, label: str, how: str) -> NoReturn:
    """Raise for a job that left no output. `how` is the target's account, if no host gave one."""
    found = exit_status.read(job)
    exit_status.raise_if_final(found)
    why = exit_status.diagnosis(found) or how
    raise InterruptedRunError(f"{label} did not finish. {why} Run the same again to go on.")
