"""The flow's side of the stage: its jobs, and showing what they found."""

import dataclasses
import logging

from infra.errors import UserError
from infra.storage.manifest import Manifest
from infra.tracking import SCORING_TAG, Run
from models.config import SamplingConfig
from tasks.artifacts.bundles import content_digest, select, spec_of
from tasks.artifacts.keys import keyed
from tasks.evaluation.config import EvaluateConfig
from tasks.evaluation.metrics.junk import junk_warning, lesser_warnings
from tasks.evaluation.scoring import Scoring, score
from tasks.jobs.launch import Context, run_job
from tasks.jobs.stage_tasks import StageResult, Stopwatch, stage_task
from tasks.jobs.stored_text import text_for_job
from tasks.reporting import format_metric, publish_image, say
from tasks.stages.evaluate.config import EvaluationSpec
from tasks.stages.train_dalle.config import DalleSettings
from tasks.stages.train_dalle.tokenizer import prepare_tokenizer
from tasks.training.data.shuffle import spread

_HEADLINE = ("image_loss", "base_image_loss", "caption_gain", "frechet_distance", "clip_score")
_IMAGES = {
    "samples": "What the model draws for each prompt",
    "base": "Each prompt's samples above those of the untuned base, from the same seed",
    "nearest": "Each sample above the training image that is most like it",
    "reconstructions": "Held-out images above what the VAE makes of them",
    "image_to_text": "Held-out images under the model's captions",
    "shapes": "The same prompts and seed, at each size that the model can draw",
    "super_resolution": "Held-out images, halved and upscaled again",
    "edges_to_image": "What the model draws along the edges of held-out images",
}


@stage_task
def evaluate(
    context: Context,
    sources: dict[str, str],
    settings: DalleSettings,
    config: EvaluateConfig,
    sampling: SamplingConfig,
) -> StageResult:
    """Measure a model. `sources` has the URIs of the "dalle", the "vae" and the "tokens"."""
    stopwatch = Stopwatch("evaluate")
    dalle = Manifest.load(sources["dalle"])
    tokens = Manifest.load(sources["tokens"])
    tokenizer = prepare_tokenizer(settings.text, tokens, context.root)
    job = context.job(
        EvaluationSpec(settings, config, sampling, int(tokenizer.metrics["longest_caption"])),
        inputs={"model": content_digest(select(dalle.files)), "tokens": tokens.key},
        settings={"evaluate": keyed(config), "sampling": keyed(sampling)},
        sources=sources | text_for_job(spec_of(dalle.files), context.root, tokens, config.prompts),
    )
    output, ran = run_job(job, "Evaluating", context)
    for name, description in _IMAGES.items():
        if file := output.files.get(f"{name}.png"):
            publish_image(name.replace("_", "-"), file.read(), description, file.url)
    if config.is_scored:
        scoring = _scoring(context, settings, config, tokens)
        scores, scored = score(scoring.drawing(dalle, sampling), config, context)
        output = dataclasses.replace(output, metrics=output.metrics | scores.metrics)
        _record(scores, config, tokens, context)
        ran |= scored
    result = stopwatch.result(output, ran, *_HEADLINE)
    if output.metrics.get("caption_gain") == 0:
        say("The held-out images all have one caption, so the caption gain tells nothing.")
    if warning := junk_warning(output.metrics):
        say(warning, logging.WARNING)
    for warning in lesser_warnings(output.metrics):
        say(warning, logging.WARNING)
    return result


@stage_task
def choose_guidance(
    context: Context,
    sources: dict[str, str],
    settings: DalleSettings,
    config: EvaluateConfig,
    sampling: SamplingConfig,
) -> SamplingConfig:
    """Try each of `config.guidances`. Evaluation then finds its images drawn and scored."""
    dalle = Manifest.load(sources["dalle"])
    tokens = Manifest.load(sources["tokens"])
    scoring = _scoring(context, settings, config, tokens)
    distances = {}
    for guidance in config.guidances:
        drawing = scoring.drawing(dalle, dataclasses.replace(sampling, guidance=guidance))
        distances[guidance] = score(drawing, config, context)[0].metrics["kernel_distance"]
    best = min(distances, key=distances.__getitem__)
    tried = ", ".join(f"{format_metric(value)} at {each:g}" for each, value in distances.items())
    say(f"Guidance is {best:g}, since the kernel distance is {tried}.")
    return dataclasses.replace(sampling, guidance=best)


def _scoring(
    context: Context, settings: DalleSettings, config: EvaluateConfig, tokens: Manifest
) -> Scoring:
    samples = spread(tokens.details["shard_sizes"]["eval"], config.scored_samples).tolist()
    if len(samples) < 2:
        raise UserError("A score needs two held-out images. Raise data.eval_fraction.")
    return Scoring(context, settings.train, config, tokens, samples)


def _record(scores: Manifest, config: EvaluateConfig, tokens: Manifest, context: Context) -> None:
    """Log the scores with their method, without which a distance means nothing."""
    names = {"features": config.features, "clip": config.clip}
    extractors = [f"{n} ({scores.settings[s]['revision'][:12]})" for s, n in names.items() if n]
    if config.inception:
        extractors.append("Inception")
    method = (
        f"Scored by {' and '.join(extractors)}, with features at {config.feature_size} px, against "
        f"{scores.metrics['scored_samples']:.0f} held-out images of tokens/{tokens.key}."
    )

    def write(run: Run) -> None:
        run.metrics("evaluation", scores.metrics)
        run.tag(SCORING_TAG, method)

    say(method)
    context.tracking.send(SCORING_TAG, write)
