from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from models.errors import ModelError
from models.generators.transformer.config import TransformerConfig
from models.generators.transformer.sequences import build_prompts, build_sequences
from models.layers.attention import apply_rope, rope_table
from models.tasks import TASKS
from tests.models.tiny import CONDITIONED, autoencoder, examples, spec, transformer


def gradients(model, batch):
    losses = model(batch)
    return losses, torch.autograd.grad(losses["loss"].sum(), list(model.parameters()))


@pytest.mark.parametrize(
    "options", [{}, {"sandwich_norm": True, "z_loss": 0.01, "caption_modulation": True}]
)
def test_padding_changes_neither_losses_nor_gradients(options):
    model = transformer(**options)
    batch = examples([5, 0, 2]) + examples([1, 6], "image_to_text")
    packed = gradients(model, build_sequences(batch, model.spec))
    padded = gradients(model, build_sequences(batch, model.spec, fixed_text_length=11))
    torch.testing.assert_close(packed, padded)
    alone = [model(build_sequences([each], model.spec))["loss"] for each in batch]
    torch.testing.assert_close(torch.cat(alone), packed[0]["loss"])


def test_padding_is_not_computed():
    model = transformer()
    rows = {}
    for name in ("layers.0.mlp", "text_head"):
        model.get_submodule(name).register_forward_hook(
            lambda _, inputs, __, name=name: rows.update({name: inputs[0].shape[:-1].numel()})
        )
    model(build_sequences(examples([8, 2] * 4), model.spec))
    assert rows == {"layers.0.mlp": 4 * ((8 + 11) + (2 + 11)), "text_head": 4 * (9 + 3)}


@pytest.mark.parametrize("split_codes", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_each_loss_is_that_of_predicting_a_token_from_those_before_it(task, split_codes):
    """Fails if attention can see ahead, or if any target is off by one."""
    model = transformer(
        autoencoder(levels=(3, 2, 5)),
        split_codes=split_codes,
        caption_modulation=split_codes,
    )
    (example,) = examples([4], task)
    batch = build_sequences([example], model.spec)
    targets = {
        "image": example.latents.ravel().tolist(),
        "text": [*example.text.ids, model.spec.text_size],
    }
    for part, wanted in targets.items():
        start = ([2, 12] if task == "image_to_text" else [6, 1])[part == "text"]
        logits = [
            model.next_logits(batch.ids[:, :end], batch.positions[:, :end], batch.grid, part)
            for end in range(start, start + len(wanted))
        ]
        expected = F.cross_entropy(torch.cat(logits), torch.tensor(wanted))
        torch.testing.assert_close(model(batch)[f"{part}_loss"][0], expected)


def test_ids_that_pad_the_tables_have_no_logits():
    model = transformer()
    prompts = build_prompts(examples([3]), spec(), "image")
    assert model.image_head.out_features == 128
    assert model.next_logits(prompts.ids, prompts.positions, (3, 3), "image").shape == (1, 30)
    assert model.next_logits(prompts.ids, prompts.positions, (3, 3), "text").shape == (1, 21)


def test_rope_rotates_each_pair_as_a_product_of_complex_numbers_does():
    """Of a head's six pairs, two each follow time, the row and the column."""
    x = torch.randn(1, 1, 12)
    angles = torch.tensor([-3, -3 / 1000**0.5, 2, 2 / 10, 5, 5 / 10])
    wanted = torch.view_as_complex(x.view(6, 2)) * torch.polar(torch.ones(6), angles)
    found = apply_rope(x, rope_table(torch.tensor([-3, 2, 5]), head_dim=12))
    torch.testing.assert_close(found.view(6, 2), torch.view_as_real(wanted))


def test_codes_out_of_range_are_refused():
    (example,) = examples([3])
    with pytest.raises(ValueError, match="below 30"):
        build_sequences([replace(example, latents=example.latents + 30)], spec())


def test_heads_must_divide_the_width():
    with pytest.raises(ModelError, match="does not split into 3 heads"):
        TransformerConfig(width=64, num_heads=3)


def test_an_added_condition_starts_with_no_effect_and_cannot_be_silenced():
    stem = transformer(tasks=CONDITIONED, condition_norm=True).stem
    conditions = torch.randint(-128, 128, (2, 6, 6, 4), generator=torch.Generator().manual_seed(0))
    assert not stem(conditions).any()
    torch.nn.init.eye_(stem.mix.weight)
    before = stem(conditions)
    stem.patches.weight.data -= 0.5  # Without the norm, this would switch most units off.
    torch.testing.assert_close(stem(conditions), before, atol=1e-3, rtol=0)
    assert before.any() and not stem(0 * conditions).any()
