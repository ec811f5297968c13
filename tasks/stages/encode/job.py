"""Running an autoencoder over tars, in a job or on a Ray actor."""

import itertools
import math
from collections.abc import Mapping

import numpy as np
import torch

from infra.devices.backends import Backend
from infra.storage.manifest import File, Manifest
from models.batching import batches_by_shape
from models.io.loading import ModelFiles, create_autoencoder
from tasks.artifacts.bundles import locator
from tasks.data.shards import ShardSet
from tasks.jobs.host.work import Work
from tasks.stages.encode.encoding import Encoding, TarToEncode, TokensSpec
from tasks.training.sizing.cost import usable
from tasks.training.sizing.halving import BatchLimit
from tasks.training.sizing.inference import images_to_encode
from tasks.training.state import load


class Encoder:
    """Encodes a tar on this host's devices. All hosts call it together, and keep in lockstep."""

    def __init__(self, vae: Mapping[str, File], largest_tar: int, backend: Backend) -> None:
        """`largest_tar` is a number of images. No batch needs to be larger."""
        self._backend = backend
        stored = ModelFiles(locator(vae))
        self._model = create_autoencoder(stored.autoencoder_spec)
        room = usable(backend.accelerator.memory_bytes)
        fitting = images_to_encode(self._model, backend.device.type == "cpu", room)
        load(self._model, stored.autoencoder_weights(), backend)
        self._limit = BatchLimit("encoding images", self._model, backend)
        enough = math.ceil(largest_tar * backend.hosts.count / backend.num_replicas)
        images_per_replica = min(*backend.hosts.gather(fitting), enough)
        self._rows = backend.own_rows(range(images_per_replica * backend.num_replicas))

    @torch.no_grad()
    def __call__(self, order: TarToEncode, is_mine: bool = True) -> None:
        """Encode a tar and store its latents. Tars that hosts take together have one shape.

        A host that has no tar left keeps step with another's, of which it reads nothing.
        """
        backend = self._backend
        rows = self._rows
        stored = order.stored_latents() if is_mine else {}
        batches = order.batches(len(rows), stored) if is_mine else ()
        no_images = np.empty((0, *order.policy.shape), np.uint8)
        new: list[np.ndarray] = []
        for pixels in itertools.chain(batches, itertools.repeat(no_images)):
            if not backend.hosts.all_reduce_max([len(pixels)])[0]:  # No host has an image left.
                break
            # Black images fill the batch, so that a compiled program sees only one shape.
            padded = np.pad(pixels, [(0, len(rows) - len(pixels)), (0, 0), (0, 0), (0, 0)])
            latents = self._limit.map(self._model.encode, backend.put(torch.from_numpy(padded)))
            backend.end_step()
            new.extend(backend.collect(latents)[rows.start : rows.start + len(pixels)].numpy())
        if is_mine:
            order.commit(new, stored, self._model.spec.latents)


def make(work: Work, spec: TokensSpec) -> Manifest:
    """Encode the tars that have no latents. In each round, every host takes one."""
    job = work.job
    hosts = work.backend.hosts
    shards = ShardSet.open(job.sources["shards"])
    vae = Manifest.load(job.sources["vae"])
    encoding = Encoding(shards, vae, job.root, "mirrored" in job.inputs)
    encode = Encoder(vae.files, encoding.largest_tar, work.backend)
    missing = hosts.first(encoding.missing)
    orders = [encoding.orders[key] for key in missing]
    total = len(encoding.orders)
    done = total - len(missing)
    for places in batches_by_shape([order.policy.shape for order in orders], hosts.count):
        work.journal.progress(done, total)
        is_mine = hosts.index < len(places)
        encode(orders[places[hosts.index if is_mine else 0]], is_mine)
        done += len(places)
    hosts.gather(None)  # Every host's latents are stored.
    return encoding.finish(missing) if hosts.index == 0 else encoding.output
