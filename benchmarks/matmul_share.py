"""Whole training steps against the machine's rate for one large product, in the same precision.

The arithmetic that is counted is the model's: no padding, no masked half of causal attention, and
nothing that is computed twice.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import shapes
from benchmarks.recipe_steps import generator_stepper
from benchmarks.training import matmul_turn, our_step
from benchmarks.turns import rates, timed
from infra.devices.backends import Backend
from infra.devices.backends.base import cpu_has_bfloat16
from models.interfaces import Trainable
from tasks.training.optimizers import orthogonalise

_WIDE = "{width: 512, mlp_width: 1408, num_layers: 6, num_heads: 8}"
_TINY = shapes.Shape(4, 4, 4, 64, batch_size=2, width=32, num_layers=1, num_heads=2)
_ROUNDS = 3


def measure() -> dict[str, Any]:
    """A job on this processor would train all three in the first precision."""
    results: dict[str, Any] = {}
    for precision in ["bf16", "fp32"] if cpu_has_bfloat16() else ["fp32"]:
        results[precision] = {
            "dense": transformer(_TINY if shapes.REHEARSING else shapes.DENSE, precision),
            "example": transformer(_TINY if shapes.REHEARSING else shapes.EXAMPLE, precision),
            "latent": latent(precision),
        }
    return results


def transformer(shape: shapes.Shape, precision: str) -> dict[str, float]:
    backend = shapes.prepare("cpu", precision)
    return _share(our_step(shape, backend), shape.batch_size * shape.flops, backend)


def latent(precision: str) -> dict[str, float]:
    """Time the recipe at 256 px, with its transformer as large as the dense shape's."""
    size = "data.image_size=32" if shapes.REHEARSING else f"dalle.model={_WIDE}"
    stepper = generator_stepper("latent", size, f"dalle.train.precision={precision}")
    found = _share(stepper.take, stepper.flops, stepper.backend)
    with_muon = 1 + _muon_flops(stepper.model) / stepper.flops
    return found | {"share_counting_muon": round(found["share_of_matmul"] * with_muon, 3)}


def _share(step: Callable[[], object], flops: float, backend: Backend) -> dict[str, float]:
    step()  # Memory is found and kernels are generated.
    found = rates({"step": lambda: flops / timed(step), "matmul": matmul_turn(backend)}, _ROUNDS)
    return {
        "seconds": round(flops / found["step"], 3),
        "matmul_gflops": round(found["matmul"] / 1e9),
        "share_of_matmul": round(found["step"] / found["matmul"], 3),
    }


def _muon_flops(model: Trainable) -> int:
    matrices = [each for block in model.blocks() for each in block.parameters() if each.ndim > 1]
    with FlopCounterMode(display=False) as counter:
        for matrix in matrices:
            orthogonalise(torch.empty_like(matrix, device="meta").flatten(1)[None])
    return counter.get_total_flops()
