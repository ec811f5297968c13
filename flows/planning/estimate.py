"""How long a run's training would take and what it would cost, from its arithmetic alone."""

import math
from dataclasses import dataclass, replace

from flows.config import RunConfig
from flows.planning.epochs import epochs_warnings, num_steps
from flows.planning.plan import Plan
from infra.devices.accelerators import assumed_price
from infra.errors import UserError
from tasks.data.check.counting import count_images
from tasks.demo import shapes
from tasks.evaluation.subject.config import FEWEST_HELD_OUT
from tasks.training.config import TrainConfig


@dataclass(frozen=True)
class Training:
    """The length of one model's training. A measure that is not known is None."""

    steps: int | None
    epochs: float | None
    hours: float | None


@dataclass(frozen=True)
class Estimate:
    models: dict[str, Training]
    num_images: int | None
    """How many images there are to train on."""
    num_devices: int
    mfu: float | None
    """The share of peak speed that is assumed, or None if the device's peak is not known."""
    price: float | None
    """Dollars for one device for an hour."""
    warnings: list[str]

    @classmethod
    def of(cls, plan: Plan, speed: float | None = None) -> "Estimate":
        """`speed` is training's operations in a second. By default it follows from `plan.mfu`."""
        run = plan.run
        warnings = list[str]()
        num_images = _num_images(run, warnings)
        speed = speed or run.plan.mfu * plan.device.peak_flops * plan.mesh.size
        models = {}
        for name, fit in plan.models.items():
            own = None if name == "vae" and run.vae.source else num_images
            config = getattr(run, name).train
            steps_per_hour = 3600 * speed / (fit.flops_per_sample * config.batch_size or math.inf)
            if name == "vae":
                models[name] = _training(config, own, steps_per_hour)
            else:
                models[name] = _generators_training(run, own, steps_per_hour, warnings)
        if "train_vae" not in run.stages():
            models = {}
        warnings += epochs_warnings({n: each.epochs for n, each in models.items()}, num_images)
        price = assumed_price(plan.device) if run.plan.price is None else run.plan.price
        mfu = run.plan.mfu if speed else None
        estimate = cls(models, num_images, plan.mesh.size, mfu, price, warnings)
        tpu = run.compute.tpu
        hours = estimate.hours
        if run.compute.target == "tpu" and tpu.rent and hours and hours > tpu.max_hours:
            warnings.append(
                f"One run holds a slice for at most compute.tpu.max_hours={tpu.max_hours:g}. Raise "
                f"that, or expect to start it {math.ceil(hours / tpu.max_hours):,} times."
            )
        return estimate

    @property
    def hours(self) -> float | None:
        known = [each.hours for each in self.models.values() if each.hours is not None]
        return sum(known) if len(known) == len(self.models) else None

    @property
    def cost(self) -> float | None:
        if self.hours is None or self.price is None:
            return None
        return self.hours * self.num_devices * self.price


def _generators_training(
    run: RunConfig, num_images: int | None, steps_per_hour: float, warnings: list[str]
) -> Training:
    """Count the steps on class images, and the hours of a rehearsal, too."""
    dalle = run.dalle
    rows_per_epoch = num_images and num_images * (2 if dalle.prior.images else 1)
    training = _training(dalle.train, rows_per_epoch, steps_per_hour)
    num_spared = min(run.data.num_to_hold_out(num_images or 0), run.choose.held_out_images)
    if dalle.every_image and "choose" in run.stages() and num_spared >= FEWEST_HELD_OUT:
        warnings.append("The time includes a rehearsal. choose.held_out_images=0 leaves that out.")
        return replace(training, hours=training.hours and 2 * training.hours)
    return training


def _training(config: TrainConfig, num_images: int | None, steps_per_hour: float) -> Training:
    """Work out every measure of length. The shortest holds, so an unknown one leaves a bound."""
    steps = num_steps(config, num_images)
    hours = config.hours
    if steps_per_hour:
        if hours and (steps is None or steps > hours * steps_per_hour):
            steps = round(hours * steps_per_hour)
        elif steps:
            hours = steps / steps_per_hour
    epochs = steps * config.batch_size / num_images if steps and num_images else None
    return Training(steps, epochs, hours)


def _num_images(run: RunConfig, warnings: list[str]) -> int | None:
    data = run.data
    if run.plan.images:
        return run.plan.images
    found = None
    if data.source and data.source not in shapes.SOURCES:
        try:
            found = count_images(run.curate.reading(data))
        except (UserError, OSError) as error:  # A plan may be for another machine.
            warnings.append(f"The images could not be counted. {error}")
    if not (found := found or data.max_samples):
        return None
    held_out = max(round(found * data.eval_fraction), data.num_to_hold_out(found))
    return found if data.eval_source or run.dalle.every_image else max(1, found - held_out)
