"""The training loop, for every model and device."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from infra.devices.backends import Backend
from models.interfaces import Trainable
from models.io.weights import Weights
from tasks.training.checkpoints import Checkpoints, DivergedError
from tasks.training.config import TrainConfig
from tasks.training.data.prefetch import Prefetcher
from tasks.training.journal import Journal
from tasks.training.objective import Objective
from tasks.training.schedule import Schedule
from tasks.training.sizing.halving import BatchLimit
from tasks.training.state import Record, TrainState, fill_from, initialise
from tasks.training.step import Scalars, TrainStep, microbatch_size

_log = logging.getLogger(__name__)

_RECENT_STEPS = 100


class StoppedError(Exception):
    """Training was asked to stop, and has saved a checkpoint."""


@contextlib.contextmanager
def _stepping(record: Record) -> Iterator[None]:
    """Count the time inside this context as spent on steps."""
    started = time.monotonic()
    yield
    record.step_seconds += time.monotonic() - started


@contextlib.contextmanager
def _evaluating(state: TrainState) -> Iterator[None]:
    """Have the model compute as the finished one would, with its average and without dropout."""
    state.model.eval()
    with state.average.applied():
        yield
    state.model.train()


class _Steps:
    """Takes each step on its batch, in smaller microbatches once memory has run out."""

    def __init__(
        self,
        state: TrainState,
        objective: Objective,
        schedule: Schedule,
        config: TrainConfig,
        backend: Backend,
        seed: int,
    ) -> None:
        self._state = state
        self._objective = objective
        self._config = config
        self._make_feed = functools.partial(Prefetcher, objective, schedule, backend=backend)
        self._make_step = functools.partial(TrainStep, state, backend=backend, seed=seed)
        # Limits that were stored for the recomputing of all blocks are named by True.
        is_partial = config.recomputed_share < 1
        recomputed = config.recomputed_share if is_partial else config.activation_checkpointing
        savings = recomputed, config.frozen_weights, config.optimizer
        self._limit = BatchLimit("training", state.model, backend, *savings)
        self._wanted = microbatch_size(config, backend)
        self._use_microbatches_of(self._limit.within(self._wanted))

    def take(self, lr: float) -> Scalars:
        return self._limit.run(functools.partial(self._take, lr), self._wanted)

    def close(self) -> None:
        self._feed.close()

    def _use_microbatches_of(self, size: int) -> None:
        config = dataclasses.replace(self._config, microbatch_size=size)
        self._size = size
        self._feed = self._make_feed(config)
        self._step = self._make_step(config)

    def _take(self, lr: float, size: int) -> Scalars:
        record = self._state.record
        if size != self._size:  # This step ran out of memory, and starts again.
            self.close()
            self._state.model.zero_grad()
            self._use_microbatches_of(size)
        batch = self._feed.next(record)
        with _stepping(record):
            return self._step(batch, lr, self._objective.weight(record.step))


class Trainer:
    """Steps a model through its objective, and logs, evaluates and saves it on the way."""

    def __init__(
        self,
        objective: Objective,
        config: TrainConfig,
        seed: int,
        backend: Backend,
        checkpoints: Checkpoints,
        journal: Journal,
        milestones: Sequence[float] = (),
    ) -> None:
        """`milestones` are shares of the run, at each of which a checkpoint is saved and kept."""
        self._milestones = milestones
        self._objective = objective
        self._config = config
        self._seed = seed
        self._backend = backend
        self._checkpoints = checkpoints
        self._journal = journal
        self._schedule = Schedule(config, objective.num_samples)
        self._unlogged: list[dict[str, Tensor]] = []
        self._logged_at = 0.0

    def train(
        self, model: Trainable, should_stop: Callable[[], bool], parent: Weights | None = None
    ) -> TrainState:
        """Train a model that is on the meta device, from the last checkpoint or else `parent`."""
        state = TrainState.allocate(model, self._config, self._backend)
        if self._checkpoints.restore(state):
            _log.info("Resuming from the checkpoint at step %d.", state.record.step)
            if parent is not None:
                fill_from(parent, state.inherited_tensors(), self._backend)
        else:
            initialise(model, self._seed, self._backend, parent)
        self._backend.end_step()
        steps = _Steps(
            state, self._objective, self._schedule, self._config, self._backend, self._seed
        )
        try:
            with contextlib.closing(steps):
                self._run(state, steps, should_stop)
        finally:
            self._checkpoints.wait()
        if self._config.patience:
            state.best_step = self._checkpoints.restore_weights(state, state.record.best_steps())
            _log.info("Keeping the weights of step %d, for their held-out loss.", state.best_step)
        state.average.adopt()
        model.eval()
        return state

    def _is_out_of_patience(self, record: Record) -> bool:
        patience = self._config.patience
        return patience is not None and record.evaluations_since_best() >= patience

    def _run(self, state: TrainState, steps: _Steps, should_stop: Callable[[], bool]) -> None:
        config = self._config
        schedule = self._schedule
        record = state.record
        started = time.monotonic() - record.seconds
        saved_at = record.seconds
        self._logged_at = time.monotonic()
        finished = schedule.progress(record.step, record.seconds) == 1
        finished |= self._is_out_of_patience(record)
        self._journal.curves(record.curves)
        while not finished:
            lr = schedule.lr(record.step, record.seconds)
            self._unlogged.append(steps.take(lr))
            # All hosts must agree on the time and on stopping, or they would take other branches.
            proposal = [time.monotonic() - started, should_stop()]
            record.seconds, stop = self._backend.hosts.all_reduce_max(proposal)
            self._journal.progress(record.step, schedule.total_steps(record.step, record.seconds))

            progress = schedule.progress(record.step, record.seconds)
            finished = progress == 1
            num_new = sum(each <= progress for each in self._milestones) - len(record.kept_steps)
            record.kept_steps += [record.step] * num_new
            evaluate = finished or record.step % config.eval_every == 0
            overdue = record.seconds - saved_at >= 60 * config.checkpoint_minutes
            save = evaluate or stop or overdue or record.step % config.checkpoint_every == 0
            save = save or num_new > 0
            if save or record.step % config.log_every == 0:
                self._log(state, lr, evaluate)
            if evaluate:
                finished |= self._is_out_of_patience(record)
            if save:
                best = record.best_steps()[:1] if config.patience else []
                self._checkpoints.save(state, [*best, *record.kept_steps])
                saved_at = record.seconds
            if evaluate:
                self._preview(state)
            if stop:
                raise StoppedError(f"Stopped at step {record.step}, with a checkpoint.")

    def _log(self, state: TrainState, lr: float, evaluate: bool) -> None:
        """Add a point to the curves. This is where the host waits for the device."""
        record = state.record
        with _stepping(record):
            steps = [{k: v.cpu().item() for k, v in each.items()} for each in self._unlogged]
        self._unlogged.clear()
        skipped = [bool(step.pop("skipped")) for step in steps]
        self._count_skipped(record, skipped)
        good = [step for step, was_skipped in zip(steps, skipped, strict=True) if not was_skipped]
        point: dict[str, float] = {"step": record.step, "lr": lr, "skipped": record.num_skipped}
        if good:
            point |= {name: statistics.fmean(step[name] for step in good) for name in good[0]}
        point |= self._speed(len(steps))
        if evaluate:
            with _evaluating(state):
                losses = self._objective.held_out(state.model, self._config.eval_samples)
            point |= {f"held_out_{name}": value for name, value in losses.items()}
        self._logged_at = time.monotonic()
        record.curves.append(point)
        self._journal.curves(record.curves)

    def _preview(self, state: TrainState) -> None:
        """Draw a preview once this step's checkpoint is stored, so that a crash loses nothing."""
        self._checkpoints.wait()
        with _evaluating(state):
            image = self._objective.preview(state.model)
        self._journal.image(f"step-{state.record.step:09}", image)
        self._logged_at = time.monotonic()

    def _speed(self, num_steps: int) -> dict[str, float]:
        """Measure the speed since the last point of the curves, leaving evaluation out."""
        rate = num_steps * self._config.batch_size / (time.monotonic() - self._logged_at)
        speed = {"samples_per_second": rate}
        speed["tokens_per_second"] = rate * self._objective.tokens_per_sample
        if peak := self._backend.accelerator.peak_flops * self._backend.mesh.size:
            speed["mfu"] = rate * self._objective.flops_per_sample / peak
        return speed

    def _count_skipped(self, record: Record, skipped: list[bool]) -> None:
        """Note which of the latest steps were skipped, and raise if too many recent ones were."""
        for step in itertools.compress(range(record.step - len(skipped), record.step), skipped):
            record.num_skipped += 1
            recent = [each for each in record.recently_skipped if each > step - _RECENT_STEPS]
            record.recently_skipped = [*recent, step]
            if len(record.recently_skipped) > self._config.max_skipped_steps:
                raise DivergedError(
                    f"Training diverged: by step {step + 1}, {len(record.recently_skipped)} recent "
                    "steps had a loss or gradient that was not finite. They were skipped and no "
                    "bad weights were saved. Lower the lr, or set the precision to fp32."
                )
        if any(skipped):
            _log.warning("Skipped %d steps that were not finite.", sum(skipped))
