"""Opening a stored model as a bundle, on one device or split over a mesh."""

import os
from typing import TYPE_CHECKING

from infra.devices.compute import ComputeConfig
from infra.runtime.spinning import share_the_cores
from models.config import SamplingConfig
from tasks.artifacts.bundles import locator
from tasks.artifacts.stored_models import StoredModel, find_model

if TYPE_CHECKING:  # Torch takes seconds to import, and a mistyped name is refused without it.
    from models.bundle import Bundle


def load_bundle(model: str | os.PathLike[str], device: str = "auto") -> "Bundle":
    """Open `models:/NAME@champion`, `models:/NAME/3`, `hf:NAME`, or a bundle or a checkpoint."""
    return open_model(find_model(os.fspath(model)), device)


def open_model(stored: StoredModel, device: str = "auto") -> "Bundle":
    """Load a model that has been found. On "xla" it is split over all of this host's chips."""
    from infra.devices.backends import create_backend
    from models.bundle import Bundle
    from models.io.loading import ModelFiles, create_generator
    from tasks.inference.anchor_captions import anchor_captions_of
    from tasks.inference.on_mesh import bundle_on
    from tasks.inference.preprocessing import Reader
    from tasks.training.state import load

    share_the_cores()
    spec = stored.spec
    files = ModelFiles(locator(stored.files))
    sampling = SamplingConfig(**stored.sampling)
    if device != "xla":
        bundle = Bundle.open(files, Reader.of(spec), sampling, device)
    else:
        backend = create_backend(ComputeConfig(device="xla"), "auto")
        model = create_generator(spec)
        load(model, files.weights(), backend)
        bundle = bundle_on(backend, model, files, sampling)
    bundle.caveats = stored.caveats
    bundle.name_anchors(anchor_captions_of(stored))
    return bundle
