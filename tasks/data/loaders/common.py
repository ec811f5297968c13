"""What the loaders share: this process's rank, seeded randomness, tokens and options."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch.utils.data import get_worker_info

from infra.errors import UserError


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return the rank and world size: as given, or the process group's, or those torchrun set."""
    if rank is None and world_size is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        rank = int(os.environ.get("RANK", 0))
        world_size = int(os.environ.get("WORLD_SIZE", 1))
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise UserError(
            f"rank is {rank} and world_size is {world_size}. Give both, with rank from 0 to "
            "world_size - 1, or give neither."
        )
    return rank, world_size


def find_worker() -> tuple[int, int]:
    """Return this DataLoader worker's number, and how many workers there are."""
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


def seeded_rng(*numbers: int) -> np.random.Generator:
    """Return a generator that depends on these numbers and nothing else."""
    # NumPy pads a seed with zeros, so without the length (1, 0) would be the same as (1,).
    return np.random.default_rng([len(numbers), *numbers])


def require_at_least(minimum: int, **values: int) -> None:
    """Refuse, by its name, any argument that is not a whole number of at least `minimum`."""
    for name, value in values.items():
        if not isinstance(value, int | np.integer) or value < minimum:
            raise UserError(f"{name} is {value!r}. Give a whole number of at least {minimum}.")


def loader_options(num_workers: int, pin_memory: bool, persistent_workers: bool) -> dict[str, Any]:
    """Return the arguments for a DataLoader over a dataset that yields whole batches."""
    require_at_least(0, num_workers=num_workers)
    return {
        "batch_size": None,
        "num_workers": num_workers,
        "pin_memory": pin_memory,
        "persistent_workers": persistent_workers and num_workers > 0,
        # Without its own, a loader draws from the trainer's generator at the start of each epoch.
        "generator": torch.Generator(),
    }


class Tokenize:
    """Turns captions into int64 [batch, max_length], cut and padded.

    It takes a tokenizer of `transformers` or of `tokenizers`, or a function such as
    `clip.tokenize`, which sets its own length.
    """

    def __init__(self, tokenizer: Tokenizer | Callable[..., Any], max_length: int) -> None:
        require_at_least(1, max_length=max_length)
        if isinstance(tokenizer, Tokenizer):
            padding = tokenizer.padding or {}
            tokenizer = Tokenizer.from_str(tokenizer.to_str())  # The caller's stays as it is.
            tokenizer.enable_truncation(max_length)
            tokenizer.enable_padding(**padding | {"length": max_length, "pad_to_multiple_of": None})
        elif not callable(tokenizer):
            raise UserError(
                f"The tokenizer is {tokenizer!r}. Pass the tokenizer itself, such as "
                "AutoTokenizer.from_pretrained(NAME), or a function from captions to ids."
            )
        elif getattr(tokenizer, "pad_token_id", 0) is None:
            raise UserError(
                "The tokenizer has no padding token. Give it one: "
                "tokenizer.pad_token = tokenizer.eos_token"
            )
        self._tokenizer = tokenizer
        self._max_length = max_length

    def __call__(self, captions: list[str]) -> torch.Tensor:
        if isinstance(self._tokenizer, Tokenizer):
            ids = [each.ids for each in self._tokenizer.encode_batch(captions)]
        elif hasattr(self._tokenizer, "model_max_length"):
            options = {"padding": "max_length", "truncation": True, "max_length": self._max_length}
            ids = self._tokenizer(captions, **options)["input_ids"]
        else:
            ids = self._tokenizer(captions)
        return torch.as_tensor(ids, dtype=torch.int64)
