"""The encode stage: every picture becomes the VAE's codes, once."""

from infra.manifest import Manifest
from tasks.data.shards import ShardSet
from tasks.encoding import Encoding
from tasks.jobs.job import Job
from tasks.jobs.launch import run_job
from tasks.ray_encoding import encode_shards
from tasks.reporting import stage_progress
from tasks.stage import Context, StageResult, Stopwatch, stage_task


@stage_task
def encode(context: Context, shards_uri: str, vae_uri: str, mirror: bool = False) -> StageResult:
    stopwatch = Stopwatch("encode")
    shards, vae = ShardSet.open(shards_uri), Manifest.load(vae_uri, "vae")
    compute = context.target.compute
    if compute.encodes_on_target:
        encoding = Encoding(shards, vae, context.root, mirror)
        key, inputs = encoding.output.key, encoding.output.inputs
        job = Job(context.root, "tokens", key, inputs, {}, encoding.sources, {}, compute)
        output, ran = run_job(job, "Encoding", context)
    else:
        with stage_progress("Encoding") as progress:
            output, ran = encode_shards(shards, vae, context.root, progress, mirror)
    return stopwatch.result(output, ran, "samples")
