"""The encode stage: every picture becomes the VAE's codes, once."""

from infra.manifest import Manifest
from tasks.data.shards import ShardSet
from tasks.encoding import encode_shards
from tasks.reporting import stage_progress
from tasks.stage import Context, StageResult, Stopwatch, stage_task


@stage_task
def encode(context: Context, shards_uri: str, vae_uri: str) -> StageResult:
    stopwatch = Stopwatch("encode")
    shards, vae = ShardSet.open(shards_uri), Manifest.load(vae_uri, "vae")
    with stage_progress("Encoding") as progress:
        output, ran = encode_shards(shards, vae, context.root, progress)
    return stopwatch.result(output, ran, "samples")
