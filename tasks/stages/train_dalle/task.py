"""The flow's side of the stage: making its job, and running it unless its output is there."""

from collections.abc import Mapping
from dataclasses import replace

from infra.errors import UserError
from infra.storage.manifest import Manifest
from models.config import SamplingConfig
from models.generators import family_named
from tasks.artifacts.bundles import vae_digest
from tasks.artifacts.migrations.ignored_settings import key_under
from tasks.jobs.job import Job
from tasks.jobs.launch import Context, run_job
from tasks.jobs.stage_tasks import StageResult, Stopwatch, stage_task
from tasks.stages.train_dalle.config import DalleSettings, DalleSpec, PreviewConfig
from tasks.stages.train_dalle.earlier_models import adopt_mislabelled
from tasks.stages.train_dalle.inputs import training_inputs


@stage_task
def train_dalle(
    context: Context,
    tokens_uri: str,
    vae_uri: str,
    settings: DalleSettings,
    evaluate: PreviewConfig,
    sampling: SamplingConfig,
    aids: Mapping[str, Manifest] | None = None,
) -> StageResult:
    """Train the generator, with `settings` as `parents.inherit` gives them.

    `evaluate` and `sampling` shape only the previews. `aids` has the "masks" and the
    "class_images", if the settings ask for them.
    """
    stopwatch = Stopwatch("train_dalle")
    tokens = Manifest.load(tokens_uri, "tokens")
    vae = Manifest.load(vae_uri, "vae")
    job = dalle_job(context, tokens, vae, settings, evaluate, sampling, aids)
    adopt_mislabelled(job, tokens, vae)
    # On the run's target, this calls `make` in this folder's job.py, which `KINDS` names.
    output, ran = run_job(job, f"Training the {family_named(settings.model.type).noun}", context)
    return stopwatch.result(output, ran, "steps", "loss", "parameters")


def dalle_job(
    context: Context,
    tokens: Manifest,
    vae: Manifest,
    settings: DalleSettings,
    evaluate: PreviewConfig,
    sampling: SamplingConfig,
    aids: Mapping[str, Manifest] | None = None,
) -> Job:
    if tokens.inputs["vae"] != vae_digest(vae):
        raise UserError(
            f"The tokens at {tokens.uri} were made by another VAE than the one at {vae.uri}, "
            "which would draw nonsense from them. Encode the data with this VAE."
        )
    aids = aids or {}
    prompts = [*evaluate.prompts]
    if "class_images" in aids:
        prompts.append(aids["class_images"].details["prompt"])
    inputs = training_inputs(context.root, tokens, vae, settings, prompts)
    digests = inputs.digests | {name: each.key for name, each in aids.items()}
    sources = inputs.sources | {name: each.uri for name, each in aids.items()}
    spec = DalleSpec(settings, evaluate, sampling, inputs.spec.as_json())
    job = context.job(spec, digests, inputs.key_settings, sources)
    return replace(job, key=key_under(job.root, job.kind, spec.VERSION, job.inputs, job.settings))
