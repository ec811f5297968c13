"""Loading a version to serve, beside the one that is being served.

The new version takes over whatever the two have in common: the autoencoder, the text encoder, and
the base under its adapters. Those are the same tensors, and nothing is changed in place. So the old
version can finish its requests, and stays whole if the new one fails to load.
"""

import gc
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from infra.runtime.spinning import share_the_cores
from infra.storage.manifest import File, digest
from models.bundle import shrink_to_fit
from models.config import ADAPTERS, SamplingConfig
from models.interfaces import Autoencoder, Generator, TextEncoder
from models.io import lora
from models.io.hub import weight_map
from models.io.loading import ModelFiles
from models.io.published import HubRef
from models.io.quantizing import quantize
from models.io.weights import Box, Weights, named_tensors
from models.layers.quantized import BITS
from tasks.artifacts.bundles import base_digest, content_digest, locator, select
from tasks.artifacts.stored_models import StoredModel
from tasks.inference.anchor_captions import anchor_captions_of
from tasks.inference.origins import model_digest
from tasks.inference.preprocessing import Reader
from tasks.inference.serving.joint_drawing import JointBundle

_TRIAL_STEPS = 2


class ServedModel:
    """One version. Making it fetches its files, and `load` then builds it from them."""

    bundle: JointBundle
    loaded_at: int

    def __init__(self, stored: StoredModel, previous: "ServedModel | None" = None) -> None:
        """Do all that may wait on a network. It runs no model, so any thread may call it."""
        self.stored = stored
        self.uri = stored.uri
        self._files: _SharedFiles = _SharedFiles(stored, previous._files if previous else None)
        self._files.fetch()
        self.digest = model_digest(stored)
        self._caveats = stored.caveats
        self._anchor_captions = anchor_captions_of(stored)

    def load(self, device: str) -> None:
        """Build the model, and prove it on one image.

        No other thread may be drawing meanwhile. While `transformers` and `diffusers` load a model
        they change torch's default type for the whole process, which would change the noise.
        """
        share_the_cores()
        gc.collect()  # What an earlier version held on the GPU must count as free.
        torch.cuda.empty_cache()
        bundle = _open(self._files, SamplingConfig(**self.stored.sampling), device)
        bundle.caveats = self._caveats
        bundle.name_anchors(self._anchor_captions)
        if "text_to_image" in bundle.tasks:  # A text encoder is loaded only by its first prompt.
            steps = _TRIAL_STEPS if "steps" in bundle.sampling_settings else None
            bundle.generate("a trial", steps=steps)
        self.bundle = bundle
        self.loaded_at = int(time.time())


class _HeldWeights(Weights):
    """A base whose tensors are in memory. One that is not is read from `source`."""

    def __init__(self, source: Weights, holds_what_is_read: bool) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._source = source
        self._holds_what_is_read = holds_what_is_read

    def __contains__(self, name: str) -> bool:
        return name in self.tensors or name in self._source

    def read(self, name: str, shape: Sequence[int], box: Box | None = None) -> Tensor:
        tensor = self.tensors.get(name)
        if tensor is None or list(tensor.shape) != list(shape):
            tensor = self._source.read(name, shape)
            if self._holds_what_is_read:
                self.tensors[name] = tensor
        return tensor[box] if box else tensor


class _SharedFiles(ModelFiles):
    """A version's files. A part that the version before has loaded is taken from that one."""

    def __init__(self, stored: StoredModel, previous: "_SharedFiles | None") -> None:
        super().__init__(locator(stored.files))
        self._stored = stored
        self._keys: dict[str, str] = _keys_of_parts(stored)
        self.parts: dict[str, Any] = {}
        """Those of "autoencoder", "tokenizer" and "base" that are in memory."""
        if previous:
            same = {part for part, key in self._keys.items() if previous._keys[part] == key}
            self.parts = {part: previous.parts[part] for part in same & previous.parts.keys()}

    def fetch(self) -> None:
        """Download and check every file that loading will read."""
        unneeded = _own_base(self._stored) if "base" in self.parts else {}
        for name in self._stored.files.keys() - unneeded.keys():
            self.locate(name)
        spec = self.spec
        published = {
            "autoencoder": spec.autoencoder.base,
            "tokenizer": spec.text_encoder,
            "base": spec.base if spec.has_base_weights else None,
        }
        for part, reference in published.items():
            if reference and part not in self.parts:
                _download_weights(HubRef.of(reference))
                for other in reference.get("others", ()):  # A pipeline's further encoders.
                    _download_weights(HubRef.of(reference | other))

    def load_autoencoder(self, device: torch.device | str) -> Autoencoder:
        if "autoencoder" not in self.parts:
            self.parts["autoencoder"] = super().load_autoencoder(device)
        return self.parts["autoencoder"]

    def load_tokenizer(self, device: torch.device | str = "cpu", lookup: Any = None) -> TextEncoder:
        if "tokenizer" not in self.parts:
            self.parts["tokenizer"] = super().load_tokenizer(device, lookup)
        return self.parts["tokenizer"]

    def frozen_weights(self) -> Weights:
        """Return the base. If adapters are to be merged into it, the host keeps it as it was."""
        keeps_adapters = self.spec.family.keeps_adapters
        if "base" not in self.parts and (keeps_adapters or self.spec.lora):
            self.parts["base"] = _HeldWeights(super().frozen_weights(), not keeps_adapters)
        return self.parts.get("base") or super().frozen_weights()


def _open(files: _SharedFiles, sampling: SamplingConfig, device: str) -> JointBundle:
    keeps_adapters = files.spec.family.keeps_adapters
    is_base_on_device = keeps_adapters and "base" in files.parts
    shrink = _shrink_like_the_base if is_base_on_device else shrink_to_fit
    bundle = JointBundle.open(files, Reader.of(files.spec), sampling, device, shrink)
    if keeps_adapters and not is_base_on_device:
        files.parts["base"].tensors = _base_tensors(bundle.generator)
    return bundle


def _shrink_like_the_base(generator: Generator, files: _SharedFiles, device: torch.device) -> None:
    """A base that is on the device already keeps its format, whatever memory is now free."""
    for format in BITS:
        if any(name.endswith(f".{format}_codes") for name in files.parts["base"].tensors):
            quantize(generator, format)


def _base_tensors(generator: nn.Module) -> dict[str, Tensor]:
    """Return all but a generator's adapters, by the names that they have in its base."""
    return {
        name.replace(".base_layer.", "."): tensor.detach()
        for name, tensor in named_tensors(generator).items()
        if not lora.is_adapter(name)
    }


def _keys_of_parts(stored: StoredModel) -> dict[str, str]:
    """Hash all that decides each part of a model."""
    spec = stored.spec
    files = stored.files
    base = base_digest(files) if spec.has_base_weights else content_digest(_own_base(stored))
    vocabulary = content_digest(select(files, "tokenizer"))
    return {
        "autoencoder": content_digest(select(files, "vae")),
        "tokenizer": digest([vocabulary, spec.max_text_tokens, spec.text_encoder, spec.base]),
        "base": base,
    }


def _own_base(stored: StoredModel) -> dict[str, File]:
    """Return the files of the generator's weights, without its adapters and its description."""
    return {
        name: file
        for name, file in select(stored.files, "transformer-", "transformer.index").items()
        if not name.startswith(ADAPTERS)
    }


def _download_weights(published: HubRef) -> None:
    if published.is_folder:
        return
    whole, index = published.weight_names
    found = published.find(index, whole)
    if found.name == index:
        for shard in set(weight_map(found).values()):
            published.find(shard)
