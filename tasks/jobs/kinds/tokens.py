"""Encode pictures on the devices that train. Hosts take a tar each, and step together."""

import itertools
from collections.abc import Iterable

import numpy as np
import torch

from infra.backends import Backend
from infra.images import ImagePolicy
from infra.manifest import Manifest
from models.bundle import empty_vae
from models.vae import Vae
from tasks.bundles import locator
from tasks.data.shards import ShardSet
from tasks.encoding import Encoding, batch_size_for
from tasks.jobs.work import Work
from tasks.training.state import load


def make(work: Work) -> Manifest:
    job, backend, hosts = work.job, work.backend, work.backend.hosts
    shards, vae = ShardSet.open(job.sources["shards"]), Manifest.load(job.sources["vae"])
    encoding, locate = Encoding(shards, vae, job.root, "mirrored" in job.inputs), locator(vae.files)
    model = empty_vae(locate)
    load(model, "vae", locate, backend)
    missing, total = hosts.first(encoding.missing), len(encoding.orders)
    # As many as a host's devices can take, but no more than the largest tar has.
    most = max(shard.num_records for shard in (*shards.shards("train"), *shards.shards("eval")))
    each = min(
        batch_size_for(backend.device.type, shards.policy),
        -(-most * hosts.count // backend.num_replicas),
    )
    rows = backend.own_rows(range(each * backend.num_replicas))
    for start in range(0, len(missing), hosts.count):
        work.journal.progress(total - len(missing) + start, total)
        mine = start + hosts.index
        order = encoding.orders[missing[mine]] if mine < len(missing) else None
        batches = order.batches(shards.policy, len(rows)) if order else ()
        codes = _encode(model, batches, rows, shards.policy, backend)
        if order:
            order.fill(np.concatenate(codes), model.config.vocab_size)
    hosts.gather(None)  # Every host's codes are stored.
    return encoding.finish(missing) if hosts.index == 0 else encoding.output


@torch.no_grad()
def _encode(
    model: Vae, batches: Iterable[np.ndarray], rows: range, policy: ImagePolicy, backend: Backend
) -> list[np.ndarray]:
    """Batches are filled up with black, as are those of a host that has run out."""
    codes, nothing = [], np.empty((0, *policy.shape), np.uint8)
    for pixels in itertools.chain(batches, itertools.repeat(nothing)):
        if not backend.hosts.largest([len(pixels)])[0]:
            break
        padded = np.pad(pixels, [(0, len(rows) - len(pixels)), (0, 0), (0, 0), (0, 0)])
        found = model.encode(backend.put(torch.from_numpy(padded)))
        backend.end_step()
        codes.append(backend.collect(found)[rows.start : rows.start + len(pixels)].numpy())
    return codes
