"""The forms of attention that a CPU takes, each beside torch's own."""

import pytest
import torch
import torch.nn.functional as F

from models.generators.transformer.sequences import build_sequences
from models.layers import attention, tiled_attention
from models.layers.attention import KvCache, apply_rope, rope_table
from models.layers.paged_cache import PagedKvCache
from tests.models.tiny import autoencoder, examples, flow, transformer


def with_gradients(output, inputs):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return [output.float(), *torch.autograd.grad((output * weights).sum(), inputs)]


@pytest.mark.parametrize(("precision", "error"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("kind", ["causal", "masked", "cross"])
@pytest.mark.parametrize("in_one_tile", [True, False])
def test_tiles_give_torchs_attention_and_gradients(
    monkeypatch, in_one_tile, kind, precision, error
):
    if not in_one_tile:  # Neither the heads nor the queries then divide evenly.
        monkeypatch.setattr(tiled_attention, "_SCORES_IN_A_TILE", 700)
        monkeypatch.setattr(tiled_attention, "_MOST_QUERIES", 8)
        monkeypatch.setattr(tiled_attention, "_MOST_CAUSAL_QUERIES", 8)
    torch.manual_seed(0)
    lengths = (23, 17, 17) if kind == "cross" else (23, 23, 23)
    inputs = [torch.randn(3, length, 3, 16, requires_grad=True) for length in lengths]
    heads = [each.transpose(1, 2) for each in inputs]
    visible = torch.arange(23) < torch.tensor([23, 1, 9]).view(3, 1, 1, 1)
    visible = visible if kind == "masked" else None
    options = {"is_causal": kind == "causal", "scale": None if kind == "cross" else 0.3}
    with torch.autocast("cpu", enabled=precision == torch.bfloat16):
        tiled = tiled_attention.tiled_attention(*heads, visible, **options)
    plain = F.scaled_dot_product_attention(*heads, visible, **options)
    assert tiled.dtype == precision
    results = (with_gradients(each, inputs) for each in (tiled, plain))
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < error * theirs.norm()


@pytest.mark.parametrize("family", ["transformer", "flow"])
def test_a_model_learns_the_same_with_tiles_and_without(monkeypatch, family):
    model = transformer() if family == "transformer" else flow(autoencoder(levels=(3, 2, 5)))
    batch = model.inputs(examples([7, 0, 2]), None)
    results = []
    for uses_tiles in (True, False):
        monkeypatch.setattr(attention, "onednn_is_better", lambda answer=uses_tiles: answer)
        results.append(with_gradients(model(*batch)["loss"], list(model.parameters())))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_rope_by_complex_numbers_is_the_plain_rotation(monkeypatch):
    x = torch.randn(2, 5, 3, 2, 12, requires_grad=True)
    table = rope_table(torch.randint(9, (2, 5, 3)), 12)
    quick = with_gradients(apply_rope(x, table), x)
    monkeypatch.setattr(attention, "is_training_on_cpu", lambda _: False)
    torch.testing.assert_close(quick, with_gradients(apply_rope(x, table), x))


def test_a_batch_is_packed_to_a_round_size_unless_it_is_nearly_full():
    spec = transformer().spec
    assert build_sequences(examples([7, 6, 7]), spec).real is None
    ragged = build_sequences(examples([8, 0, 0, 1]), spec)
    lengths = torch.tensor([19, 11, 11, 12])
    real = (torch.arange(19) < lengths[:, None]).flatten().nonzero()
    assert len(ragged.real) == 64
    assert torch.isin(real, ragged.real).all()


@pytest.mark.parametrize("prompt_length", [1, 31, 32, 40])
@torch.no_grad()
def test_pages_give_what_the_plain_cache_does_and_no_row_sees_another(prompt_length):
    torch.manual_seed(0)
    mask = torch.arange(prompt_length) >= torch.tensor([[0], [prompt_length - 1], [0]])
    paged = PagedKvCache(mask, 35)
    plain = KvCache(mask, 35)
    alone = PagedKvCache(mask[:1], 35)
    for count in [prompt_length] + [1] * 35:
        for cache in (paged, plain, alone):
            cache.advance(count)
        for layer in range(2):
            inputs = torch.randn(3, 3, 2, count, 8)
            mixed = paged.attend(layer, *inputs, 0.4)
            torch.testing.assert_close(mixed, plain.attend(layer, *inputs, 0.4))
            assert torch.equal(mixed[:1], alone.attend(layer, *inputs[:, :1], 0.4))
