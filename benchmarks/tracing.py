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

import numpy as np
import psutil
import torch
from models.sequences import Example, build_sequences

from benchmarks.turns import timed
from flows.config import load_config
from flows.planning.plan import Plan
from infra.devices.backends import create_backend
from models.generators.transformer.model import Transformer
from models.interfaces import Generator
from tasks.training.state import TrainState, initialise
from tasks.training.step import TrainStep

_CAPTION, _NUM_HOSTS, _STEPS = 14, 4, 12


def _let_this_thread_go_first() -> None:
    """Virtual devices compute on the host's own cores, which chips do not."""
    for thread in psutil.Process().threads():
        if thread.id != threading.get_native_id():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))


def measure() -> dict[str, Any]:
    plan = Plan.of(run := load_config("coco"))
    os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES=str(plan.mesh.size // _NUM_HOSTS))
    import torch_xla

    backend, real, train = create_backend(run.compute, "bf16"), plan.transformer(), run.dalle.train
    with torch.device("meta"):
        narrow = dataclasses.replace(real.config, width=8 * real.config.num_heads)
        model = Transformer(narrow, dataclasses.replace(real.vocabulary, grid=2))
    small = dataclasses.replace(train, batch_size=backend.num_replicas)
    state = TrainState.allocate(model, small, backend)
    initialise(model, 0, backend)

    def batch(of: Generator, rows: int) -> Any:
        example = Example("text_to_image", [1] * _CAPTION, np.zeros(of.vocabulary.num_cells), 1.0)
        sequences = build_sequences([example] * rows, of.vocabulary, run.dalle.text.max_tokens)
        return backend.put((sequences,))

    step, steps, batches = TrainStep(state, small, backend, 0), [], []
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
