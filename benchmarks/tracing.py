"""The time that one of the four hosts of `coco`'s slice takes for a step of the transformer.

It has a virtual device for each of its chips. The time depends on the number of tensors and not on
their size, so the model is narrowed until a CPU can run it. Batches are made at their real size.
"""

import contextlib
import dataclasses
import os
import statistics
import threading
from typing import Any

import psutil

from benchmarks.turns import timed
from flows.config import load_config
from flows.planning.plan import Plan
from infra.devices.backends import create_backend
from models.examples import Example, Text
from models.interfaces import Generator
from models.io.loading import create_generator
from tasks.training.state import TrainState, initialise
from tasks.training.step import TrainStep

_CAPTION = 14
_NUM_HOSTS = 4
_STEPS = 12


def _let_this_thread_go_first() -> None:
    """Lower the other threads, since virtual devices use the host's cores and chips do not."""
    for thread in psutil.Process().threads():
        if thread.id != threading.get_native_id():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))


def measure() -> dict[str, Any]:
    plan = Plan.of(run := load_config("coco"))
    os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES=str(plan.mesh.size // _NUM_HOSTS))
    import torch_xla

    backend = create_backend(run.compute, "bf16")
    real = plan.generator()
    train = run.dalle.train
    narrow = dataclasses.replace(real.spec.config, width=8 * real.spec.config.num_heads)
    four_cells = {"size": 2 * real.spec.latents.reduction, "channels": 3}
    autoencoder = dataclasses.replace(real.spec.autoencoder, image=four_cells)
    model = create_generator(dataclasses.replace(real.spec, autoencoder=autoencoder, config=narrow))
    small = dataclasses.replace(train, batch_size=backend.num_replicas)
    state = TrainState.allocate(model, small, backend)
    initialise(model, 0, backend)

    def batch(of: Generator, rows: int) -> Any:
        latents = of.spec.latents.zeros(*of.spec.grid)
        example = Example("text_to_image", Text([1] * _CAPTION), latents, 1.0)
        return backend.put(of.inputs([example] * rows, run.dalle.text.max_tokens))

    step = TrainStep(state, small, backend, 0)
    steps = []
    batches = []
    for _ in range(_STEPS):
        inputs = [batch(model, small.batch_size)]
        _let_this_thread_go_first()
        steps.append(timed(lambda: step(inputs, train.lr)))  # noqa: B023
        torch_xla.sync(wait=True)
        batches.append(timed(lambda: batch(real, train.batch_size // _NUM_HOSTS)))
    flops = train.batch_size * real.estimate(_CAPTION).flops
    seconds = {"step": statistics.median(steps[2:]), "batch": statistics.median(batches[2:])}
    seconds["chips_at_half_mfu"] = 2 * flops / (plan.device.peak_flops * plan.mesh.size)
    return {f"{name}_ms": round(1000 * each, 1) for name, each in seconds.items()}
