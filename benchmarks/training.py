"""Whole training steps: making the batch, both passes, clipping and AdamW."""

import contextlib
import dataclasses
import json
import subprocess
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from benchmarks import shapes
from benchmarks.shapes import TEXT_SIZE, Shape
from benchmarks.turns import PEERS, peer_python, rates, report, timed
from infra.devices.backends import Backend
from models.examples import Example, Text
from models.layers.onednn import fastest_matmuls
from tasks.training.config import TrainConfig
from tasks.training.state import TrainState, initialise
from tasks.training.step import TrainStep

_LR = 3e-4
Turn = Callable[[], float]


def example() -> dict[str, Any]:
    shape = shapes.EXAMPLE
    backend = shapes.prepare("cpu")
    with _dalle_pytorch(shape) as (peer, size):
        found = rates({"ours": our_turn(shape, backend, 4), "dalle-pytorch": peer}, 2)
    sizes = {"ours": shapes.count(shape.ours()), "dalle-pytorch": size}
    return report(found, "dalle-pytorch", "samples a second") | {"parameters": sizes}


def dense() -> dict[str, Any]:
    shape = shapes.DENSE
    backend = shapes.prepare("cpu")
    with _dalle_pytorch(shape) as (peer, _):
        return _against_llama(shape, backend, 1, {"dalle-pytorch": peer})


def billion() -> dict[str, Any]:
    return _against_llama(shapes.BILLION, shapes.prepare("cuda"), 10, {})


def _against_llama(
    shape: Shape, backend: Backend, steps: int, others: dict[str, Turn]
) -> dict[str, Any]:
    llama = shape.llama(backend.device)
    turns = {"ours": our_turn(shape, backend, steps), "llama": _llama(llama, shape, backend, steps)}
    found = rates(turns | others | {"matmul": matmul_turn(backend)}, 4)
    flops = found["ours"] * shape.flops
    matmul = found.pop("matmul")
    result = report(found, "llama", "samples a second")
    result["parameters"] = {"ours": shapes.count(shape.ours()), "llama": shapes.count(llama)}
    result |= {"matmul_gflops": round(matmul / 1e9), "share_of_matmul": round(flops / matmul, 3)}
    if peak := backend.accelerator.peak_flops:
        result["mfu"] = round(flops / peak, 3)
    return result


def _turn(step: Callable[[], object], work: float, steps: int, backend: Backend) -> Turn:
    def run(count: int) -> None:
        for _ in range(count):
            step()
        shapes.wait(backend)

    def turn() -> float:
        run(1)  # A virtual machine takes back memory that lay idle during the others' turns.
        return steps * work / timed(lambda: run(steps))

    run(2)  # Memory is found and kernels are compiled.
    return turn


def our_turn(shape: Shape, backend: Backend, steps: int) -> Turn:
    return _turn(our_step(shape, backend), shape.batch_size, steps, backend)


def our_step(shape: Shape, backend: Backend) -> Callable[[], None]:
    model = shape.ours()
    config = TrainConfig(batch_size=shape.batch_size)
    state = TrainState.allocate(model, config, backend)
    rng = np.random.default_rng(0)
    initialise(model, 0, backend)
    train_step = TrainStep(state, config, backend, 0)

    def step() -> None:
        texts = rng.integers(TEXT_SIZE, size=(shape.batch_size, shape.caption)).tolist()
        codes = rng.integers(shape.num_codes, size=(shape.batch_size, shape.grid, shape.grid))
        rows = [
            Example("text_to_image", Text(ids), own, 0.125)
            for ids, own in zip(texts, codes, strict=True)
        ]
        batch = backend.put(model.inputs(rows, None))
        train_step([batch], _LR)

    return step


def _llama(model: Any, shape: Shape, backend: Backend, steps: int) -> Turn:
    optimizer = torch.optim.AdamW(model.parameters(), _LR, fused=True)
    for layer in model.model.layers if backend.compiles else ():
        layer.compile()
    size = shape.batch_size, shape.caption + shape.grid**2

    @fastest_matmuls()
    def step() -> None:
        ids = torch.randint(model.config.vocab_size, size, device=backend.device)
        with backend.autocast():
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return _turn(step, shape.batch_size, steps, backend)


def matmul_turn(backend: Backend) -> Turn:
    side = 256 if shapes.REHEARSING else 2048 if backend.device.type == "cpu" else 8192
    a, b, c = torch.randn(3, side, side, dtype=backend.dtype, device=backend.device)
    return _turn(fastest_matmuls()(lambda: torch.mm(a, b, out=c)), 2 * side**3, 10, backend)


@contextlib.contextmanager
def _dalle_pytorch(shape: Shape) -> Iterator[tuple[Turn, int]]:
    """Start the peer, and yield its turn and its size. It times a step for each line sent."""
    line = [peer_python("dalle-pytorch"), "-W", "ignore", "-m", "benchmarks.peers.dalle_step"]
    line.append(json.dumps(dataclasses.asdict(shape) | {"text_size": TEXT_SIZE}))
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(line, cwd=PEERS.parents[1], text=True, **pipes) as peer:

        def answer() -> float:
            assert peer.stdout
            return float(peer.stdout.readline())

        def turn() -> float:
            print(file=peer.stdin, flush=True)
            return shape.batch_size / answer()

        yield turn, int(answer())
