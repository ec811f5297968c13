"""Compile a recipe's training step for its mesh on virtual devices, without allocating the model.

    python -m benchmarks.compilation 12b [KEY=VALUE]...

The step is the product's own: one microbatch of the planned size, then the optimizer. It rests on
private parts of torch-xla, and the CPU's compiler says nothing of a TPU's memory or speed.
"""

import dataclasses
import json
import os
import resource
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from flows.config import load_config
from flows.planning.plan import Plan
from infra.devices.backends.base import Tree
from infra.devices.backends.xla import backend as xla
from infra.devices.mesh import Spec
from models.examples import Example, Text
from tasks.training.state import TrainState
from tasks.training.step import TrainStep


class Unallocated(xla.XlaBackend):
    def _allocate(self, like: Tensor, spec: Spec) -> Tensor:
        from torch_xla.core.xla_builder import create_placeholder_tensor

        if not any(spec):
            return super()._allocate(like, spec)
        tensor = create_placeholder_tensor(list(like.shape), like.dtype)
        xla._native._xla_annotate_custom_sharding(tensor, self._devices.get_op_sharding(spec))
        return tensor

    def program(self, step: Callable[..., Tree], state: Sequence[Tensor]) -> Callable[..., Tree]:
        """Traced and never run, since there are no values."""
        return self._with_noise(step)


def measure(config: str, overrides: Sequence[str]) -> dict[str, Any]:
    from torch_xla.debug import metrics

    plan = Plan.of(run := load_config(config, overrides=overrides))
    os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES=str(plan.mesh.size))
    backend = Unallocated("bf16", plan.mesh, xla.connect(run.compute)[0])
    model = plan.generator()
    length = run.dalle.text.max_tokens
    size = plan.models["dalle"].microbatch_size * plan.mesh.num_replicas
    train = dataclasses.replace(run.dalle.train, batch_size=size)
    example = Example("text_to_image", Text([0]), model.spec.latents.zeros(*model.spec.grid), 1.0)
    batch = backend.put(model.inputs([example] * size, length))

    started = time.monotonic()
    state = TrainState.allocate(model, train, backend)
    results = TrainStep(state, train, backend, run.seed)([batch], train.lr)
    traced = time.monotonic()
    outputs = [*results.values(), *state.weights().values(), *state.optimizer.state.values()]
    xla._native._xla_warm_up_cache(outputs, [])
    if metrics.executed_fallback_ops() or not metrics.metric_data("CompileTime"):
        sys.exit(f"It was not compiled whole:\n{metrics.short_metrics_report()}")
    return {
        "parameters": plan.models["dalle"].parameters,
        "mesh": dataclasses.asdict(plan.mesh),
        "batch": list(batch[0].ids.shape),
        "tracing_seconds": round(traced - started, 1),
        "compiling_seconds": round(time.monotonic() - traced, 1),
        "peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 1),
    }


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    print(json.dumps(measure(sys.argv[1], sys.argv[2:]), indent=1))
