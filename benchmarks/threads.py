"""What a second thread gains for a step, beside what its operations leave room for."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import shapes
from benchmarks.recipe_steps import generator_stepper
from benchmarks.training import matmul_turn
from benchmarks.turns import rates, timed

_GRAIN_SIZE = 32_768  # ATen does an operation on no more values than this on one thread.
_ROUNDS = 2 if shapes.REHEARSING else 30


def measure() -> dict[str, Any]:
    """Two threads of one core, which is what some clouds' two cores are, gain no large product."""
    backend = shapes.prepare("cpu")
    one, two = _with_one_and_two_threads(matmul_turn(backend), 2)
    results: dict[str, Any] = {"large_product_gain": round(two / one, 2)}
    for recipe in ("flow", "small"):
        step = generator_stepper(recipe).take
        one, two = _with_one_and_two_threads(functools.partial(_rate, step), _ROUNDS)
        torch.set_num_threads(1)
        profiles = [_Profile().of(step) for _ in range(3)]
        profile = min(profiles, key=lambda each: each.large_seconds)
        divisible_share = min(1, profile.large_seconds * one)
        results[recipe] = {
            "ms_with_one": round(1000 / one, 1),
            "ms_with_two": round(1000 / two, 1),
            "gain": round(two / one, 2),
            "operations": profile.num_operations,
            "large_operations": profile.num_large,
            "share_in_large_operations": round(divisible_share, 2),
            "gain_if_those_halved": round(1 / (1 - divisible_share / 2), 2),
        }
    return results


def _rate(step: Callable[[], object]) -> float:
    return 1 / timed(step)


def _with_one_and_two_threads(turn: Callable[[], float], rounds: int) -> list[float]:
    def with_threads(count: int) -> float:
        torch.set_num_threads(count)
        return turn()

    turns = {str(count): functools.partial(with_threads, count) for count in (1, 2)}
    return list(rates(turns, rounds).values())


class _Profile(TorchDispatchMode):
    """Counts operations, and times those that are large enough to be divided among threads."""

    num_operations = 0
    num_large = 0
    large_seconds = 0.0

    def of(self, work: Callable[[], object]) -> "_Profile":
        with self:
            work()
        return self

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        started = time.perf_counter()
        result = func(*args, **kwargs or {})
        seconds = time.perf_counter() - started
        tensors = [each for each in tree_leaves((args, result)) if isinstance(each, torch.Tensor)]
        self.num_operations += 1
        if not func.is_view and any(each.numel() > _GRAIN_SIZE for each in tensors):
            self.num_large += 1
            self.large_seconds += seconds
        return result
