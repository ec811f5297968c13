"""Prior preservation: images of the subject's class, drawn once by the base."""

from infra.storage.manifest import Manifest
from models.config import SamplingConfig
from tasks.artifacts.bundles import autoencoder_of, base_digest, spec_of
from tasks.artifacts.keys import keyed
from tasks.jobs.launch import Context, run_job
from tasks.jobs.stored_text import text_for_job
from tasks.reporting import publish_image
from tasks.stages.train_dalle.config import ClassImagesSpec, DalleSettings


def draw_class_images(
    context: Context,
    settings: DalleSettings,
    vae_uri: str,
    prompt: str,
    sampling: SamplingConfig,
    batch_size: int,
) -> Manifest:
    """Return their latents. They depend on no training image, so later runs find them stored."""
    parent = Manifest.load(str(settings.init))
    rows, columns = autoencoder_of(Manifest.load(vae_uri).files).grid
    count = settings.prior.images
    drawn = {"prompt": prompt, "count": count, "grid": [rows, columns], "sampling": keyed(sampling)}
    job = context.job(
        ClassImagesSpec(settings.train, sampling, prompt, count, rows, columns, batch_size),
        inputs={"base": base_digest(parent.files)},
        settings=drawn,
        sources={"model": parent.uri}
        | text_for_job(spec_of(parent.files), context.root, None, [prompt]),
    )
    output, _ = run_job(job, "Drawing class images", context)
    sheet = output.files["class_images.png"]
    publish_image("class-images", sheet.read(), "Some class images that the base drew", sheet.url)
    return output
