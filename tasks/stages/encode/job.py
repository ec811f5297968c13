"""Encoding tars with a VAE, in a job or on a Ray actor. Hosts take a tar each, in lockstep."""

import itertools
from collections.abc import Mapping

import numpy as np
import torch

from infra.devices.backends import Backend
from infra.images import ImagePolicy
from infra.storage.manifest import File, Manifest
from models.io.loading import ModelFiles, create_autoencoder
from tasks.artifacts.bundles import locator
from tasks.data.shards import ShardSet
from tasks.jobs.host.work import Work
from tasks.stages.encode.encoding import Encoding, TarToEncode, TokensSpec, batch_size_for
from tasks.training.state import load


class Encoder:
    def __init__(
        self, vae: Mapping[str, File], policy: ImagePolicy, most: int, backend: Backend
    ) -> None:
        """`most` is the number of images in the largest tar, and no batch is larger."""
        self._policy = policy
        self._backend = backend
        stored = ModelFiles(locator(vae))
        self._model = create_autoencoder(stored.autoencoder_spec)
        load(self._model, stored.autoencoder_weights(), backend)
        enough = -(-most * backend.hosts.count // backend.num_replicas)
        size = min(batch_size_for(backend.device.type, policy), enough)
        self._rows = backend.own_rows(range(size * backend.num_replicas))

    @torch.no_grad()
    def __call__(self, order: TarToEncode | None) -> None:
        """Batches are filled up with black, as are those of a host that has no tar left."""
        backend = self._backend
        rows = self._rows
        codes = list[np.ndarray]()
        known = order.known() if order else {}
        batches = order.batches(self._policy, len(rows), known) if order else ()
        nothing = np.empty((0, *self._policy.shape), np.uint8)
        for pixels in itertools.chain(batches, itertools.repeat(nothing)):
            if not backend.hosts.all_reduce_max([len(pixels)])[0]:
                break
            padded = np.pad(pixels, [(0, len(rows) - len(pixels)), (0, 0), (0, 0), (0, 0)])
            found = self._model.encode(backend.put(torch.from_numpy(padded)))
            backend.end_step()
            codes.extend(backend.collect(found)[rows.start : rows.start + len(pixels)].numpy())
        if order:
            order.fill(codes, known, self._model.spec.latents)


def make(work: Work, spec: TokensSpec) -> Manifest:
    job = work.job
    hosts = work.backend.hosts
    shards = ShardSet.open(job.sources["shards"])
    vae = Manifest.load(job.sources["vae"])
    encoding = Encoding(shards, vae, job.root, "mirrored" in job.inputs)
    encode = Encoder(vae.files, shards.policy, encoding.largest_tar, work.backend)
    missing = hosts.first(encoding.missing)
    total = len(encoding.orders)
    for start in range(0, len(missing), hosts.count):
        work.journal.progress(total - len(missing) + start, total)
        mine = start + hosts.index
        encode(encoding.orders[missing[mine]] if mine < len(missing) else None)
    hosts.gather(None)  # Every host's codes are stored.
    return encoding.finish(missing) if hosts.index == 0 else encoding.output
