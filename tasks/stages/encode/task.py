"""The flow's side of the stage: finding the latents, or choosing where to make them."""

import functools
import logging

from infra.devices.compute import num_local_gpus
from infra.devices.local_gpus import has_apple_gpu
from infra.runtime.mapping import has_cluster
from infra.storage import integrity
from infra.storage.manifest import Manifest
from infra.storage.room import check_room
from tasks.artifacts.copies import restore_damaged
from tasks.artifacts.kinds import source
from tasks.artifacts.outputs import discard, discard_damaged, find_intact
from tasks.data.shards import SPLITS, ShardSet
from tasks.jobs.encoder_workers import describe_workers
from tasks.jobs.job import Job
from tasks.jobs.launch import Context, run_job
from tasks.jobs.stage_tasks import StageResult, Stopwatch, stage_task
from tasks.reporting import say, stage_progress
from tasks.stages.encode.encoding import Encoding
from tasks.stages.encode.on_ray import encode_on_ray

_PIXELS_WORTH_RAY = 2**28  # That is 4,096 images at 256 px.


@stage_task
def encode(context: Context, shards_uri: str, vae_uri: str, mirror: bool = False) -> StageResult:
    """Store the latents of every image in the shards."""
    stopwatch = Stopwatch("encode")
    shards = ShardSet.open(shards_uri)
    vae = Manifest.load(vae_uri, "vae")
    encoding = Encoding(shards, vae, context.root, mirror)
    output, ran = _find_usable(encoding, context.root)
    if output:
        return stopwatch.result(output, ran, "samples")
    discard_damaged([order.output.uri for order in encoding.orders.values()])
    remedy = "Free some room with `tessera gc`"
    check_room(context.root, encoding.missing_bytes(), "The images' latents", remedy)
    if context.target.compute.encodes_on_target:
        output, ran = _as_a_job(encoding, context)
    elif _suits_one_process(shards) and encoding.missing():
        with context.on_one_device_here() as here:
            output, ran = _as_a_job(encoding, here)
    else:
        on_cpu = context.target.compute.device == "cpu"
        say(f"Encoding on {'the CPU' if on_cpu else describe_workers()}, in fp32.")
        with stage_progress("Encoding") as progress:
            output = encode_on_ray(encoding, progress, "cpu" if on_cpu else "auto")
            ran = True
    integrity.trust(output.files.values())
    return stopwatch.result(output, ran, "samples")


def _find_usable(encoding: Encoding, root: str) -> tuple[Manifest | None, bool]:
    """Return the stored output, if it is intact and so are the shards that hold its images.

    Those may be other shards than this run's: the same data in other tars have the same key.
    """
    warn = functools.partial(say, level=logging.WARNING)
    tokens, ran = find_intact(encoding.output.uri, warn)
    if tokens is None:
        return None, True
    own = source(tokens, "shards")
    checked_uri = encoding.sources["shards"]  # The stage before this one has checked those.
    if own and (own.uri == checked_uri or not restore_damaged(root, own.files.values())):
        return tokens, ran
    discard(tokens.uri)
    return None, True


def _suits_one_process(shards: ShardSet) -> bool:
    """Tell whether one job, which starts sooner than Ray, would also finish sooner.

    Ray pays on a cluster, and for much work on several GPUs or cores. This goes by the dataset
    and not by what is left to do, so that a resumed run computes the same bits.
    """
    tars = {each.tar: each.num_records for split in SPLITS for each in shards.shards(split)}
    height, width, _ = shards.policy.shape
    is_little = sum(tars.values()) * height * width < _PIXELS_WORTH_RAY
    return not has_cluster() and (is_little or num_local_gpus() == 1 or has_apple_gpu())


def _as_a_job(encoding: Encoding, context: Context) -> tuple[Manifest, bool]:
    key = encoding.output.key
    inputs = encoding.output.inputs
    compute = context.target.compute
    job = Job(context.root, "tokens", key, inputs, {}, encoding.sources, {}, compute)
    return run_job(job, "Encoding", context)
