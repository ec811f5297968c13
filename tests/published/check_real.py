"""`make check-pretrained`: the published weights themselves, beside their own libraries.

It downloads about 6 GB, and skips each model that cannot be had. The pipelines take 100 GB more,
and each is left out unless the machine has the memory to hold it in float32.
"""

import numpy as np
import psutil
import pytest
import skimage.data
import torch
import transformers
from PIL import Image

from benchmarks.published import references
from benchmarks.published.pipelines import library_draws, open_pipeline
from infra.errors import UserError
from models.generators import family_named
from models.interfaces import count_parameters
from models.io.loading import ModelFiles, create_generator
from models.text.frozen import FrozenEncoder
from tasks import load_bundle
from tasks.artifacts.bundles import locator
from tasks.artifacts.published import describe_published
from tasks.artifacts.stored_models import find_model
from tasks.evaluation.metrics.distances import frechet_distance
from tasks.evaluation.metrics.feature_extractors import InceptionFeatures
from tasks.evaluation.metrics.reconstruction import psnr
from tasks.stages.encode_text import pin_encoder
from tests.support import hub_model, unavailable

JANUS = "deepseek-community/Janus-Pro-1B"


def photo(side):
    return np.asarray(Image.fromarray(skimage.data.astronaut()).resize((side, side)))[None].copy()


def round_trip(folder, side):
    vae = ModelFiles(locator(find_model(f"hf:{folder}").files)).load_autoencoder("cpu")
    copy = vae.decode(codes := vae.encode(torch.from_numpy(photo(side)))).numpy()
    assert psnr(np.square(copy.astype(float) - photo(side)).mean()) > 18
    return codes, copy.astype(int)


def test_janus():
    folder = hub_model(JANUS, ["*.json", "*.jinja", "*.safetensors", "README.md"])
    whole = transformers.JanusForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    theirs = whole.eval(), transformers.JanusProcessor.from_pretrained(folder)
    codes, copy = round_trip(folder, 384)
    assert (codes.flatten(1) == references.janus_codes(*theirs, photo(384))).float().mean() > 0.99
    assert np.abs(copy - references.janus_pixels(*theirs, codes.flatten(1))).max() <= 1
    prompt = "a red apple on a wooden table"
    wanted = references.janus_pixels(*theirs, references.janus_draws(*theirs, [prompt], 5))[0]
    del whole, theirs
    (drawn,) = load_bundle(f"hf:{folder}", "cpu").generate(prompt, temperature=0)
    # One near tie in 576 steps changes all that follows it, so only the first rows must agree.
    assert np.abs(np.asarray(drawn)[:16].astype(int) - wanted[:16]).mean() < 8

    _, real = describe_published(f"hf:{folder}")
    _, known = describe_published(f"hf:{JANUS}")
    for name in ("config", "text_size", "latents", "grid"):
        assert getattr(real, name) == getattr(known, name)


@pytest.mark.parametrize(
    ("family", "gigabytes"), [("klein", 16), ("sdxl", 7), ("z_image", 21), ("qwen_image", 58)]
)
def test_a_pipeline(family, gigabytes):
    """`gigabytes` is the size of all its weights in 16 bits, and a CPU computes in 32."""
    if psutil.virtual_memory().total < 2.5e9 * gigabytes:
        unavailable(f"{family} needs {2.5 * gigabytes:.0f} GB of memory")
    name = family_named(family).base_to_train_on
    parts = ["*/model.safetensors", "*/diffusion_pytorch_model.safetensors", "*/*-of-*.safetensors"]
    folder = hub_model(name, ["*.json", "*.txt", "*.jinja", "README.md", *parts])
    prompt = "a red apple on a wooden table"
    settings = {"width": 320, "height": 192, "steps": 4, "guidance": 3, "seed": 0}
    wanted = library_draws(open_pipeline(folder), prompt, **settings)
    (drawn,) = load_bundle(f"hf:{folder}", "cpu").generate(prompt, **settings)
    assert np.abs(np.asarray(drawn, int) - wanted).mean() < 1
    round_trip(folder, 256)

    # What `plan` knows without the network is what is published.
    real, known = (describe_published(f"hf:{each}")[1] for each in (folder, name))
    assert (real.latents, real.shapes) == (known.latents, known.shapes)
    assert len({count_parameters([create_generator(each)]) for each in (real, known)}) == 1


@pytest.mark.parametrize(
    ("name", "subfolder", "black"),
    [("amused/amused-256", "vqvae", 0), ("kandinsky-community/kandinsky-2-2-decoder", "movq", -1)],
)
def test_a_vq_model(name, subfolder, black):
    from diffusers import VQModel

    files = ["config.json", "diffusion_pytorch_model.safetensors"]
    folder = hub_model(name, [f"{subfolder}/{each}" for each in files])
    theirs = VQModel.from_pretrained(folder / subfolder).eval()
    wanted, pixels = references.vq_round_trip(theirs, photo(256), black)
    codes, copy = round_trip(folder, 256)
    assert (codes == wanted).float().mean() > 0.99 and np.abs(copy - pixels).mean() < 1


@pytest.mark.parametrize(
    "name",
    [
        "google-t5/t5-small",
        "google/siglip-base-patch16-224",
        "openai/clip-vit-base-patch32",
        "sentence-transformers/all-MiniLM-L6-v2",
    ],
)
def test_a_text_encoder_puts_a_paraphrase_nearer_than_another_subject(name):
    encode = FrozenEncoder(pin_encoder(str(hub_model(name)), 32))
    texts = ["a photo of a dog", "a picture of a puppy", "a diagram of an engine"]
    dog, puppy, engine = (each.astype(float).mean(0) for each in encode(texts))
    assert np.linalg.norm(dog - puppy) < np.linalg.norm(dog - engine)


def test_inception_gives_the_fid_of_torchmetrics():
    pytest.importorskip("torch_fidelity", reason="needs the inception extra")
    from torchmetrics.image.fid import FrechetInceptionDistance

    try:
        features = InceptionFeatures()
    except UserError as error:
        unavailable(str(error))
    sets = [np.concatenate([np.roll(photo(64), n * step, 1) for n in range(8)]) for step in (1, 5)]
    theirs = FrechetInceptionDistance()
    for images, real in zip(sets, (True, False), strict=True):
        theirs.update(torch.from_numpy(images).movedim(-1, 1), real)
    assert frechet_distance(*map(features, sets)) == pytest.approx(
        theirs.compute().item(), rel=0.01
    )
