"""Encoding shards on Ray actors, a tar to a call."""

import functools
from collections.abc import Callable
from typing import Any

from infra.progress import Progress, no_progress
from infra.runtime.memory import tune_for_compute
from infra.runtime.ray_runtime import map_on_ray
from infra.storage.manifest import Manifest
from tasks.stages.encode.encoding import Encoding, TarToEncode


def encode_on_ray(
    encoding: Encoding, progress: Progress = no_progress, device: str = "auto"
) -> Manifest:
    """Encode the tars that have no codes, and commit the tokens."""
    missing = encoding.missing()
    total = len(encoding.orders)
    make = functools.partial(
        _encoder, encoding.vae.files, encoding.policy, encoding.largest_tar, device=device
    )
    results = map_on_ray(make, [encoding.orders[key] for key in missing], use_gpu=device != "cpu")
    for done, _ in enumerate(results, total - len(missing) + 1):
        progress(done, total)
    return encoding.finish(missing).commit()


def _encoder(*arguments: Any, device: str) -> Callable[[TarToEncode], None]:
    # Here, so that the flow's own process does not import torch.
    from infra.devices.backends import Backend
    from tasks.stages.encode.job import Encoder

    tune_for_compute()
    return Encoder(*arguments, backend=Backend.on(device, "fp32"))  # type: ignore[misc]
