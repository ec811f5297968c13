"""Device backends: placement, sharding and precision, applied to a model from outside."""

from infra.backends.base import Backend
from infra.compute import ComputeConfig

__all__ = ["Backend", "create_backend"]


def create_backend(compute: ComputeConfig, precision: str) -> Backend:
    return Backend.on(compute.device, precision)
