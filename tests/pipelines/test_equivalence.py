"""Drawing and the loss of each family, beside `diffusers` itself and the plain formulas."""

from dataclasses import replace
from unittest import mock

import diffusers
import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from benchmarks.published.pipelines import library_draws, open_pipeline, random_pipeline
from infra.devices.backends import Backend
from models.errors import ModelError
from models.examples import Example
from models.io.loading import ModelFiles, trainable_generator
from tasks import load_bundle
from tasks.artifacts.bundles import locator
from tasks.artifacts.stored_models import find_model
from tasks.training.state import initialise, place
from tests.frames import frame

PROMPT = "a red  café, by night"


@pytest.fixture(scope="module")
def bundle(folder):
    return load_bundle(f"hf:{folder}", "cpu")


@pytest.fixture(scope="module")
def pipeline(folder):
    return open_pipeline(folder)


def gap(ours, theirs):
    return np.abs(np.asarray(ours, int) - theirs).max()


@pytest.mark.parametrize("guidance", [1, 3.5])
def test_untuned_it_draws_the_librarys_image(bundle, pipeline, guidance):
    settings = {"width": 80, "height": 48, "steps": 4, "guidance": guidance}
    # Prompts of other lengths share the batch, and image i has the seed s + i.
    drawn = bundle.generate([PROMPT, ""], 2, seed=5, **settings)
    for ours, prompt, seed in [(drawn[1], PROMPT, 6), (drawn[2], "", 5)]:
        theirs = library_draws(pipeline, prompt, seed=seed, **settings)
        assert theirs.std() > 10
        assert gap(ours, theirs) <= 1
    assert gap(drawn[0], np.asarray(drawn[2], int)) > 3


def test_extrapolating_spares_passes_and_no_image_depends_on_its_batch(bundle):
    settings = {"width": 32, "height": 32, "steps": 10, "guidance": 1}
    model = bundle._sampler.model
    with mock.patch.object(model, "predict", wraps=model.predict) as predict:
        spared = bundle.generate([PROMPT, ""], extrapolate=0.6, **settings)
    assert predict.call_count == 4
    (alone,) = bundle.generate(PROMPT, extrapolate=0.6, **settings)
    assert gap(spared[0], np.asarray(alone, int)) <= 1
    with pytest.raises(ModelError, match="extrapolate must be at least 0 and below 1"):
        bundle.generate(PROMPT, extrapolate=1, **settings)


def test_extrapolating_is_exact_where_predictions_lie_on_a_line(bundle):
    settings = {"width": 32, "height": 32, "steps": 12, "guidance": 1}

    def predict(noisy, times, _):
        slopes = torch.randn(noisy.shape, generator=torch.Generator().manual_seed(0))
        return 1 + slopes * times.view(-1, 1, 1, 1) / 200

    with mock.patch.object(bundle._sampler.model, "predict", predict):
        whole, spared, fewer = (
            np.asarray(bundle.generate(PROMPT, **settings | change)[0], int)
            for change in ({}, {"extrapolate": 0.7}, {"steps": 4})
        )
    assert gap(spared, whole) <= 1 < gap(fewer, whole)


@pytest.mark.parametrize("name", ["EulerAncestralDiscrete", "DPMSolverMultistep", "DDIM"])
def test_sdxl_draws_with_the_scheduler_that_it_names(tmp_path, name):
    made = random_pipeline("sdxl")
    made.scheduler = getattr(diffusers, f"{name}Scheduler").from_config(made.scheduler.config)
    made.save_pretrained(tmp_path)
    settings = {"width": 40, "height": 56, "steps": 4, "guidance": 3}
    ours = load_bundle(f"hf:{tmp_path}", "cpu").generate(PROMPT, 2, **settings)[1]
    assert gap(ours, library_draws(open_pipeline(tmp_path), PROMPT, seed=1, **settings)) <= 1


def test_large_images_go_through_a_few_at_a_time_with_the_same_result(bundle, monkeypatch):
    settings = {"width": 32, "height": 48, "steps": 3, "image": frame(0, (32, 48))}
    pixels = torch.from_numpy(np.stack([frame(number, (32, 48)) for number in range(3)]))

    @torch.no_grad()
    def results():
        copies = bundle._vae.decode(bundle._vae.encode(pixels))
        return np.concatenate([np.stack(bundle.generate(PROMPT, 3, **settings)), copies])

    whole = results()
    sizes = []
    for module in ("autoencoders.continuous", "generators.diffusers.model"):
        monkeypatch.setattr(f"models.{module}._PIXELS_IN_A_PASS", 2 * 32 * 48)
    for owner, name in [(bundle._vae, "_encode"), (bundle._sampler, "_draw")]:
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda x, *a, f=real: sizes.append(len(x)) or f(x, *a))
    assert gap(results(), whole.astype(int)) <= 1
    assert max(sizes) == 2


def test_it_draws_any_size_that_its_patches_divide(bundle):
    step = bundle.spec.family.size_multiple
    (image,) = bundle.generate(PROMPT, width=3 * step, height=2 * step, steps=2, guidance=1)
    assert image.size == (3 * step, 2 * step)
    with pytest.raises(ModelError, match="nearest size that it can draw is 48 by 32"):
        bundle.generate(PROMPT, width=49, height=32)
    with pytest.raises(ModelError, match="has no adapter"):
        bundle.generate(PROMPT, width=32, height=32, adapter_strength=0.5)


def test_it_edits_an_image_and_says_where_a_prompt_is_cut(bundle):
    settings = {"width": 32, "height": 48, "steps": 10, "guidance": 1}
    original = frame(0, (32, 48))
    mask = Image.new("L", original.size)
    mask.paste(255, (0, 0, 32, 16))
    (edited,) = bundle.generate(PROMPT, image=original, mask=mask, **settings)
    assert np.array_equal(np.asarray(edited)[16:], np.asarray(original)[16:])
    near, far, anew = (
        np.asarray(bundle.generate(PROMPT, image=original, strength=each, **settings)[0], int)
        for each in (0.1, 0.7, 1)
    )
    assert gap(anew, np.asarray(bundle.generate(PROMPT, **settings)[0], int)) <= 1
    assert np.abs(far - anew).mean() < np.abs(near - anew).mean()
    assert bundle.overflow(PROMPT) == ""
    assert bundle.overflow("word " * 200 + "end").endswith("word end")


def plain_loss(family, pipeline, clean, noise, time):
    """One image's loss, as each family's own training example states it."""
    sigma = time / 1000
    noisy = (1 - sigma) * clean + sigma * noise
    rows, columns = clean.shape[2:]
    if family == "klein":
        states, text_ids = pipeline.encode_prompt(PROMPT)
        (found,) = pipeline.transformer(
            hidden_states=pipeline._pack_latents(noisy),
            timestep=sigma[None],
            encoder_hidden_states=states,
            txt_ids=text_ids,
            img_ids=pipeline._prepare_latent_ids(noisy),
        )[:1]
        return F.mse_loss(found, pipeline._pack_latents(noise - clean))
    if family == "z_image":
        states, _ = pipeline.encode_prompt(PROMPT)
        (found,) = pipeline.transformer([noisy[0, :, None]], 1 - sigma[None], states)[0]
        return F.mse_loss(found[None, :, 0], clean - noise)
    if family == "qwen_image":
        states, _ = pipeline.encode_prompt(PROMPT)
        found = pipeline.transformer(
            hidden_states=pipeline._pack_latents(noisy, 1, 16, rows, columns),
            timestep=sigma[None],
            encoder_hidden_states=states,
            img_shapes=[[(1, rows // 2, columns // 2)]],
        )[0]
        return F.mse_loss(found, pipeline._pack_latents(noise - clean, 1, 16, rows, columns))
    kept = pipeline.scheduler.alphas_cumprod[int(time)]
    states, _, pooled, _ = pipeline.encode_prompt(PROMPT)
    # The original was 100 by 200 px. Scaled to a height of 32, it lost 8 columns on each side.
    added = {"text_embeds": pooled, "time_ids": torch.tensor([[100.0, 200, 0, 8, 32, 48]])}
    noisy = kept.sqrt() * clean + (1 - kept).sqrt() * noise
    return F.mse_loss(pipeline.unet(noisy, time, states, added_cond_kwargs=added)[0], noise)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_loss_and_its_gradients_are_those_of_the_plain_formula(
    family, folder, recompute, monkeypatch
):
    # Attention is in tiles here whatever the processor, and in the formula it is torch's own.
    monkeypatch.setattr("models.generators.diffusers.kernels.onednn_is_better", lambda: True)
    files = ModelFiles(locator(find_model(f"hf:{folder}").files))
    spec = replace(files.spec, lora={"rank": 2, "alpha": 6})
    model = trainable_generator(spec)
    place(model, backend := Backend.on("cpu"), recompute)
    initialise(model, 0, backend, files.unmerged_weights())
    ours = {name: each for name, each in model.model.named_parameters() if each.requires_grad}
    for each in ours.values():
        each.data.normal_(std=0.1, generator=torch.Generator().manual_seed(each.numel()))

    pipeline = open_pipeline(folder)
    denoiser = pipeline.unet if family == "sdxl" else pipeline.transformer
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    if family == "klein":
        targets += ["to_qkv_mlp_proj", "single_transformer_blocks.0.attn.to_out"]
    denoiser.add_adapter(peft.LoraConfig(r=2, lora_alpha=6, target_modules=targets))
    theirs = {name: each for name, each in denoiser.named_parameters() if each.requires_grad}
    assert ours.keys() == theirs.keys()
    denoiser.load_state_dict(ours, strict=False)

    shape = (*spec.autoencoder.grid_at((32, 48)), spec.latents.channels)
    latents = np.random.default_rng(0).standard_normal(shape, np.float32)
    text, longer = files.load_tokenizer().encode([PROMPT, f"{PROMPT} and more"])
    example = Example("text_to_image", text, latents, noise_key=(0, 1, 2), original_size=(100, 200))
    (batch,) = model.inputs([example, replace(example, text=longer)], None)
    loss = model(batch)["loss"][0]
    loss.backward()

    clean = torch.from_numpy(latents).movedim(-1, 0)[None]
    noise = batch.target[:1] if family == "sdxl" else batch.target[:1] + clean
    wanted = plain_loss(family, pipeline, clean, noise, batch.times[0])
    wanted.backward()
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-5)
    assert max(each.grad.abs().max() for each in theirs.values()) > 1e-3
    for name, each in theirs.items():
        torch.testing.assert_close(ours[name].grad, each.grad, rtol=1e-3, atol=1e-5)


def test_noise_levels_are_the_familys_own_and_a_shift_leaves_held_out_ones_alone(family, folder):
    files = ModelFiles(locator(find_model(f"hf:{folder}").files))
    (text,) = files.load_tokenizer().encode(["a"])
    latents = np.random.default_rng(0).standard_normal((400, 2, 2, files.spec.latents.channels))

    def times(shift, is_training):
        model = trainable_generator(
            replace(files.spec, config=replace(files.spec.config, noise_shift=shift))
        )
        examples = [
            Example("text_to_image", text, each, noise_key=(row,) if is_training else ())
            for row, each in enumerate(latents)
        ]
        return model.inputs(examples, None)[0].times

    median = 857 if family == "z_image" else 500
    assert times(None, True).median() == pytest.approx(median, abs=50)
    assert times(3, True).median() == pytest.approx(750, abs=50)
    assert torch.equal(times(3, False), times(None, False))
