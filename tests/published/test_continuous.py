"""Published autoencoders with continuous latents give what the pipelines of `diffusers` do."""

import json

import diffusers
import numpy as np
import pytest
import torch
from diffusers.image_processor import VaeImageProcessor
from PIL import Image, ImageDraw

from models.autoencoders.diffusers_configs import CONTINUOUS, describe_continuous
from models.io.loading import ModelFiles
from tasks.artifacts.bundles import locator
from tasks.artifacts.stored_models import find_model
from tests.support import hub_model

LEVELS = {
    "block_out_channels": (8, 8, 8),
    "down_block_types": ("DownEncoderBlock2D",) * 3,
    "up_block_types": ("UpDecoderBlock2D",) * 3,
    "layers_per_block": 1,
    "norm_num_groups": 2,
}
DEEP_COMPRESSION = {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in [
        ("block_out_channels", (8, 8, 16)),
        ("block_types", ("ResBlock", "ResBlock", "EfficientViTBlock")),
        ("layers_per_block", (1, 1, 1)),
        ("qkv_multiscales", ((), (), (5,))),
    ]
}
MEANS = [0.5, -1.0, 0.25, 2.0]
STDS = [2.0, 0.5, 3.0, 1.5]
MEAN, STD = torch.tensor([MEANS, STDS])[..., None, None]


def random_model(name, **options):
    torch.manual_seed(0)
    model = getattr(diffusers, name)(**options).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(0, weight[0].numel() ** -0.5)
    return model


def drawn(width, height):
    """Draw two images of smooth colours and sharp edges."""
    colours = np.random.default_rng(0).integers(256, size=(2, 3, 3, 3), dtype=np.uint8)
    images = [Image.fromarray(each).resize((width, height)) for each in colours]
    for image in images:
        ImageDraw.Draw(image).ellipse((4, 4, 14, 14), "white")
    return images


def opened(name):
    return ModelFiles(locator(find_model(f"hf:{name}").files)).load_autoencoder("cpu")


def assert_alike(ours, images, encode, decode):
    """`encode` and `decode` do as a pipeline does."""
    processor = VaeImageProcessor(do_resize=False)
    wanted = encode(processor.preprocess(images))
    latents = ours.encode(torch.from_numpy(np.stack(images)))
    torch.testing.assert_close(latents, wanted.movedim(1, -1), atol=2e-4, rtol=1e-4)
    described = ours.spec.latents
    grid = [side // described.reduction for side in images[0].size[::-1]]
    assert latents.shape == (len(images), *grid, described.channels)

    # The flow model sees these very numbers, but for their rounding to 16 bits.
    stored = described.to_stored(latents.numpy())
    assert stored.dtype == np.float16
    np.testing.assert_allclose(described.to_floats(stored), latents, rtol=1e-3, atol=1e-6)

    pixels = np.stack(processor.postprocess(decode(wanted), "pil"))
    difference = ours.decode(latents).numpy().astype(int) - pixels
    assert np.abs(difference).max() <= 1 and np.mean(difference != 0) < 0.005
    assert len(np.unique(pixels)) > 20


@pytest.mark.slow
@pytest.mark.parametrize("size", [(48, 32), (24, 40)])
def test_the_real_autoencoder_of_stable_diffusion(size):
    """Its attention has names that the library has given up, and its config has no scaling."""
    folder = hub_model("stabilityai/sd-vae-ft-mse", ["config.json", "*.safetensors"])
    theirs = diffusers.AutoencoderKL.from_pretrained(folder).requires_grad_(False)
    assert_alike(
        opened(folder),
        drawn(*size),
        lambda signal: theirs.encode(signal).latent_dist.mode() * 0.18215,
        lambda latents: theirs.decode(latents / 0.18215).sample,
    )


@pytest.mark.parametrize(
    ("options", "mean", "std"),
    [
        ({"scaling_factor": 0.13025}, 0, 1 / 0.13025),
        ({"scaling_factor": 0.36, "shift_factor": 0.12, "use_quant_conv": False}, 0.12, 1 / 0.36),
        ({"scaling_factor": 0.5, "latents_mean": MEANS, "latents_std": STDS}, MEAN, STD / 0.5),
    ],
    ids=["sdxl", "flux", "playground"],
)
def test_an_autoencoder_kl_in_a_pipelines_folder(tmp_path, options, mean, std):
    theirs = random_model("AutoencoderKL", **LEVELS, **options)
    theirs.save_pretrained(tmp_path / "vae")
    for name in (tmp_path, f"{tmp_path}#vae", tmp_path / "vae"):
        assert_alike(
            opened(name),
            drawn(24, 16),
            lambda signal: (theirs.encode(signal).latent_dist.mode() - mean) / std,
            lambda latents: theirs.decode(latents * std + mean).sample,
        )


def test_flux_2_is_normalised_after_packing(tmp_path):
    theirs = random_model("AutoencoderKLFlux2", latent_channels=4, **LEVELS)
    mean = theirs.bn.running_mean.normal_()[:, None, None]
    std = (theirs.bn.running_var.uniform_(0.001, 4)[:, None, None] + 1e-4).sqrt()
    theirs.save_pretrained(tmp_path)
    pipeline = diffusers.Flux2KleinPipeline

    def encode(signal):
        return (pipeline._patchify_latents(theirs.encode(signal).latent_dist.mode()) - mean) / std

    def decode(latents):
        return theirs.decode(pipeline._unpatchify_latents(latents * std + mean)).sample

    assert_alike(opened(tmp_path), drawn(24, 16), encode, decode)


def test_qwen_image_takes_an_image_as_one_frame(tmp_path):
    sizes = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 1, 2, 2], "num_res_blocks": 1}
    theirs = random_model("AutoencoderKLQwenImage", latents_mean=MEANS, latents_std=STDS, **sizes)
    theirs.save_pretrained(tmp_path)
    assert_alike(
        opened(tmp_path),
        drawn(24, 16),
        lambda signal: (theirs.encode(signal[:, :, None]).latent_dist.mode()[:, :, 0] - MEAN) / STD,
        lambda latents: theirs.decode((latents * STD + MEAN)[:, :, None]).sample[:, :, 0],
    )


def test_a_deep_compression_autoencoder(tmp_path):
    sizes = {"latent_channels": 4, "attention_head_dim": 4, **DEEP_COMPRESSION}
    theirs = random_model("AutoencoderDC", scaling_factor=0.41, **sizes)
    theirs.save_pretrained(tmp_path)
    assert_alike(
        opened(tmp_path),
        drawn(24, 16),
        lambda signal: theirs.encode(signal).latent * 0.41,
        lambda latents: theirs.decode(latents / 0.41).sample,
    )


def test_a_tiny_autoencoder(tmp_path):
    sizes = {f"{side}_block_out_channels": (8,) * 4 for side in ("encoder", "decoder")}
    theirs = random_model("AutoencoderTiny", **sizes)
    theirs.save_pretrained(tmp_path)
    assert_alike(
        opened(tmp_path),
        drawn(24, 16),
        lambda signal: theirs.encode(signal).latents,
        lambda latents: theirs.decode(latents).sample,
    )


@pytest.mark.parametrize("name", sorted(CONTINUOUS.keys() - {"AutoencoderKL"}))
def test_what_a_config_leaves_out_has_the_librarys_default(name):
    with torch.device("meta"):
        whole = json.loads(getattr(diffusers, name)().to_json_string())
    assert describe_continuous(name, {"_class_name": name}) == describe_continuous(name, whole)


def test_mixed_precision_leaves_the_latents_and_the_pixels_alone(tmp_path):
    random_model("AutoencoderKL", **LEVELS).save_pretrained(tmp_path)
    model = opened(tmp_path)
    pixels = torch.from_numpy(np.stack(drawn(24, 16)))
    latents = model.encode(pixels)
    copies = model.decode(latents)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model.encode(pixels), latents)
        assert torch.equal(model.decode(latents), copies)
