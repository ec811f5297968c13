"""Negative prompts, inpainting and image-to-image, on both generators with random weights."""

import numpy as np
import pytest
import torch
from PIL import Image

from infra.images import ImagePolicy
from models.errors import ModelError
from tasks.inference.preprocessing import Reader
from tests.models import test_bundle, tiny
from tests.models.test_bundle import FSQ, HEIGHT, IMAGES, PROMPTS, WIDTH

KINDS = ["transformer", "latents", "pixels"]
MASK = np.zeros((HEIGHT, WIDTH), np.uint8)
MASK[6:, 3:13] = 255  # Its edges cut through cells.


def bundle_of(kind):
    if kind == "transformer":
        return test_bundle.bundle_of(test_bundle.transformer())
    pixels = tiny.autoencoder((HEIGHT, WIDTH), type="pixels")
    described = tiny.spec(
        pixels if kind == "pixels" else FSQ,
        "flow",
        ["text_to_image", "super_resolution", "edges_to_image"],
        num_layers=1,
        stages=((1, 8),),
        patch_size=2 if kind == "pixels" else 1,
    )
    model = test_bundle.create(described)
    generator = torch.Generator().manual_seed(0)
    for each in model.parameters():  # Its blocks would start as the identity.
        each.data.copy_(torch.randn(each.shape, generator=generator) / each[0].numel() ** 0.5)
    return test_bundle.bundle_of(model.eval())


def distance(first, second):
    return np.abs(np.stack(first).astype(int) - np.stack(second))


@pytest.mark.parametrize("kind", KINDS)
def test_a_negative_prompt_takes_the_place_of_the_empty_one(kind):
    def draw(**options):
        return bundle_of(kind).generate("a red circle", 4, **options)

    assert distance(draw(negative_prompt="a blue square"), draw()).mean() > 1
    assert distance(draw(negative_prompt=" "), draw()).max() == 0
    assert distance(draw(negative_prompt="a red circle"), draw(guidance=1)).max() <= 1


@pytest.mark.parametrize("kind", KINDS)
def test_inpainting_keeps_every_pixel_outside_the_mask_and_looks_at_them(kind):
    first, second = (
        np.stack(bundle_of(kind).generate("a red circle", 4, image=image, mask=MASK))
        for image in IMAGES[:2]
    )
    assert (first == IMAGES[0])[:, MASK == 0].all()
    assert (first != IMAGES[0])[:, MASK > 0].mean() > 0.9
    assert (first != second)[:, MASK > 0].any()


def test_what_lay_under_the_mask_leaves_no_trace():
    bundle, other = bundle_of("pixels"), np.where(MASK[..., None], IMAGES[1], IMAGES[0])
    drawn = [bundle.generate("a red circle", image=each, mask=MASK) for each in (IMAGES[0], other)]
    assert distance(*drawn).max() == 0


def test_strength_goes_from_the_image_to_a_new_drawing():
    bundle = bundle_of("pixels")
    drawn = [bundle.generate("a", image=IMAGES[0], strength=s) for s in (0.001, 0.2, None, 1)]
    changes = [distance(each, IMAGES[:1]).mean() for each in drawn]
    assert changes == sorted(set(changes)) and changes[0] < 1
    assert distance(drawn[-1], bundle.generate("a")).max() == 0


@pytest.mark.parametrize("options", [{}, {"edges": IMAGES[0]}, {"image": IMAGES[0], "mask": MASK}])
def test_a_flow_models_image_depends_on_its_neighbours_by_rounding_alone(options):
    bundle = bundle_of("pixels")
    together = bundle.generate(PROMPTS, 2, seed=4, batch_size=4, **options)
    alone = [i for p in PROMPTS for i in bundle.generate(p, 2, seed=4, batch_size=1, **options)]
    assert distance(together, alone).max() <= 1
    assert len(np.unique(np.stack(together), axis=0)) == 6


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_flow_model_upscales_in_windows(kind):
    first, second = bundle_of(kind).upscale(IMAGES[:2])
    assert first.size == (2 * WIDTH, 2 * HEIGHT) and first != second


def test_a_mask_is_fitted_as_its_image_is_and_transparency_is_kept():
    strokes = Image.new("RGBA", (8 * HEIGHT, 4 * HEIGHT), (255, 255, 255, 0))
    strokes.paste("white", (0, 0, 4 * HEIGHT, 4 * HEIGHT))
    image = Image.new("RGB", (2 * HEIGHT, HEIGHT))
    cropped, padded = (
        Reader(ImagePolicy(HEIGHT, fit=fit)).mask(strokes, image) for fit in ("crop", "pad")
    )
    assert cropped[:, :8].all() and cropped.sum() == 16 * 8
    assert padded[4:12, :8].all() and padded.sum() == 8 * 8


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("pixels", {"mask": MASK}, "needs an image"),
        ("pixels", {"strength": 0.5}, "needs an image"),
        ("pixels", {"image": IMAGES[0], "strength": 0}, "above 0"),
        ("pixels", {"image": IMAGES[0], "strength": float("nan")}, "above 0"),
        ("pixels", {"image": IMAGES[0], "mask": 0 * MASK}, "marks nothing"),
        ("pixels", {"image": IMAGES[0], "mask": MASK[8:]}, "same proportions"),
        ("pixels", {"image": b"junk"}, "Cannot read"),
        ("pixels", {"negative_prompt": "a", "guidance": 1}, "guidance is above 1"),
        ("pixels", {"top_k": 5}, "no use for top_k"),
        ("pixels", {"steps": 0}, "steps must be between"),
        ("transformer", {"mode": "low-level"}, "mode is for upscale alone"),
        ("transformer", {"batch_size": 0}, "batch_size must be at least 1"),
        ("transformer", {"steps": 5}, "no use for steps"),
        ("transformer", {"image": IMAGES[0]}, "Only a flow model"),
        ("transformer", {"image": IMAGES[0], "mask": MASK, "strength": 0.5}, "Only a flow model"),
    ],
)
def test_what_cannot_be_done_is_refused(kind, options, message):
    with pytest.raises(ModelError, match=message):
        bundle_of(kind).generate("a red circle", **options)
