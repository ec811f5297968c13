"""Choosing the device that a model is loaded onto, and asking how much room it has."""

import os

import torch

from ..errors import ModelError


def choose_device(name: str) -> torch.device:
    """`auto` is an NVIDIA GPU, or else Apple's, or else the CPU."""
    if name == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda")
        # A run that is told to use the CPU hides every GPU in this way, so Apple's follows it too.
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        return torch.device("mps" if torch.backends.mps.is_available() and not is_hidden else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ModelError(f"The device {name!r} is not available here. Try auto or cpu.") from error


def free_bytes(device: torch.device) -> int | None:
    """Return a GPU's free memory, or None for any other device."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return None
