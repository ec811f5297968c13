"""Encoding shards on Ray actors, a tar to a call."""

import functools
import itertools
from collections.abc import Callable, Mapping

from infra import storage
from infra.progress import Progress, no_progress
from infra.runtime.memory import tune_for_compute
from infra.runtime.ray_runtime import map_on_ray
from infra.storage.manifest import File, Manifest
from tasks.artifacts.parts import complete_parts
from tasks.stages.encode.encoding import Encoding, TarToEncode


def encode_on_ray(
    encoding: Encoding, progress: Progress = no_progress, device: str = "auto"
) -> Manifest:
    """Encode the tars that have no latents, and commit the stage's output."""
    missing = encoding.missing()
    total = len(encoding.orders)
    counts = itertools.count(total - len(missing) + 1)
    complete_parts(
        [encoding.orders[key] for key in missing],
        functools.partial(
            _encoder, encoding.vae.files, encoding.largest_tar, device, encoding.root
        ),
        spread=functools.partial(map_on_ray, use_gpu=device != "cpu"),
        on_result=lambda _: progress(next(counts), total),
    )
    return encoding.finish(missing).commit()


def _encoder(
    vae: Mapping[str, File], largest_tar: int, device: str, root: str
) -> Callable[[TarToEncode], None]:
    # These are imported here, so that the flow's own process does not import torch.
    from infra.devices.backends import Backend
    from tasks.stages.encode.job import Encoder
    from tasks.training.sizing import halving

    tune_for_compute()
    backend = Backend.on(device, "fp32")
    backend.limits_folder = storage.join(root, halving.FOLDER)
    return Encoder(vae, largest_tar, backend)
