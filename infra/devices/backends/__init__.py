"""Device backends: placement, sharding and precision, applied to a model from outside.

Each is a module here with a `create` function. Any `compute.device` that plain torch does not serve
is the name of one.
"""

import importlib

from infra.devices.backends.base import Backend
from infra.devices.backends.hosts import launched_hosts
from infra.devices.compute import ComputeConfig

__all__ = ["Backend", "create_backend"]


def create_backend(compute: ComputeConfig, precision: str, divisible: bool = True) -> Backend:
    """Unless the model has `divisible` layers, the devices of the `model` axis join `fsdp`."""
    module = importlib.import_module(f"{__name__}.{_module(compute)}")
    backend = module.create(compute, precision, divisible)
    backend.compiles = backend.can_compile if compute.compile == "auto" else compute.compile
    return backend


def _module(compute: ComputeConfig) -> str:
    if compute.uses_xla:
        return "xla.backend"
    if compute.device not in ("auto", "cpu", "cuda", "mps"):
        return compute.device
    return "fsdp" if launched_hosts() > 1 else "base"
