from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from infra.devices.backends import Backend
from infra.devices.mesh import Mesh
from models.config import SamplingConfig
from models.errors import ModelError
from models.examples import Text
from models.generators import autoregressive
from models.generators.autoregressive import choose, token_keys
from models.generators.common import text_table_size
from models.generators.transformer.sampling import TransformerSampler, guide
from models.generators.transformer.sequences import build_prompts, cell_positions
from models.interfaces import Runtime
from tasks.training.sampling import sampler_on
from tests.models.tiny import examples, randomised, spec, transformer

PROBABILITIES = torch.tensor([0.05, 0.5, 0.15, 0.3])


@torch.no_grad()
def decode_plainly(model, example, draw, config):
    """One image, with no cache and no batch: every token reads the whole sequence again."""
    grid = example.latents.shape
    cells = torch.from_numpy(cell_positions(grid))
    codes = torch.zeros(0, dtype=torch.long)

    def logits(example):
        ids, positions, *_ = build_prompts([example], model.spec, "image")
        ids = torch.cat([ids, codes[None] + text_table_size(model.spec)], 1)
        positions = torch.cat([positions, cells[None, : len(codes)]], 1)
        return model.next_logits(ids, positions, grid, "image")

    for key in token_keys([draw], len(cells)):
        guided = guide(logits(example), logits(replace(example, text=Text())), config.guidance)
        codes = torch.cat([codes, choose(guided, key, config)])
    return codes.view(grid)


def replaying(step):
    """As a CUDA graph does: the same kernels on the same memory, and no Python."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, kernel, types, arguments=(), options=None):
            assert kernel != torch.ops.aten._local_scalar_dense.default, "It waits for the device."
            result = kernel(*arguments, **(options or {}))
            if not kernel.is_view:
                calls.append((kernel, arguments, options or {}, result))
            return result

    def replay():
        for kernel, arguments, options, result in calls:
            fresh = kernel(*arguments, **options)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                old.data.copy_(new)

    with Recorder():
        step()
    return replay


@pytest.mark.parametrize(("num_gpus", "num_graphs"), [(1, 2), (2, 0)])
def test_previews_on_one_gpu_replay_a_graph_of_the_present_weights(
    num_gpus, num_graphs, monkeypatch
):
    graphs = mock.Mock(wraps=replaying)
    monkeypatch.setattr(autoregressive, "cuda_graph", graphs)
    backend = Backend(torch.device("cpu"), "bf16", Mesh(num_gpus))
    model = transformer()
    backend._wrap(model.blocks(), recompute=True)
    with mock.patch.object(backend, "device", torch.device("cuda")):
        sampler = sampler_on(backend, model, 6)
    monkeypatch.setattr(torch, "get_rng_state", None)  # CUDA's cannot be read during a recording.
    asked = examples([6, 0, 3]), [(7, index) for index in range(3)], SamplingConfig()
    drawn = []
    for _ in range(2):
        with backend.autocast():
            drawn.append(sampler.images(*asked))
            assert torch.equal(drawn[-1], model.sampler(Runtime(6)).images(*asked))
        model.image_head.weight.data.neg_()
    assert not torch.equal(*drawn)
    assert graphs.call_count == num_graphs


@pytest.mark.parametrize("grid", [(3, 3), (2, 4)])
@pytest.mark.parametrize(("text_length", "capture"), [(None, None), (9, None), (None, replaying)])
@pytest.mark.parametrize(
    "config",
    [
        SamplingConfig(guidance=1.0, temperature=0.3),
        SamplingConfig(guidance=3.0, temperature=0),
        SamplingConfig(guidance=5.0, temperature=0.5, top_k=9, top_p=0.8),
    ],
)
def test_cached_batched_decoding_equals_uncached(config, text_length, capture, grid):
    described = replace(spec(caption_modulation=config.guidance > 3), buckets=((6, 6), (4, 8)))
    model = randomised(described.family.create(described))
    batch = examples([6, 0, 1, 3], grid=grid)
    draws = [(7, index) for index in range(4)]
    expected = [decode_plainly(model, *each, config) for each in zip(batch, draws, strict=True)]
    found = TransformerSampler(model, Runtime(text_length), capture).images(batch, draws, config)
    assert torch.equal(found, torch.stack(expected))


def test_weights_that_are_laid_out_for_decoding_draw_the_same():
    asked = examples([6, 0, 3]), [(7, n) for n in range(3)], SamplingConfig()
    plain = transformer(width=512).sampler(Runtime()).images(*asked)
    assert torch.equal(transformer(width=512).sampler_for_inference().images(*asked), plain)


def test_guidance_sharpens_what_the_text_adds_but_never_raises_a_wild_token():
    with_text, without = torch.tensor([[0.6, 0.399, 0.001], [0.3, 0.7, 1e-9]]).log()
    found = guide(with_text, without, 2).softmax(0)
    expected = torch.tensor([0.6**2 / 0.3, 0.399**2 / 0.7, 0])
    torch.testing.assert_close(found, expected / expected.sum())
    torch.testing.assert_close(guide(with_text, without, 0), without)


def test_seed_and_index_each_change_the_image():
    draws = [(0, 0), (0, 0), (0, 1), (1, 0), (-1, 0)]
    codes = transformer().sampler(Runtime()).images(examples([3]) * 5, draws, SamplingConfig())
    assert torch.equal(codes[0], codes[1])
    assert len(codes.unique(dim=0)) == 4


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBABILITIES),
        ({"top_p": 0}, PROBABILITIES),
        ({"top_k": 99}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 0}, [0, 1.0, 0, 0]),
        ({"top_k": 2}, [0, 0.5, 0, 0.3]),
        ({"top_p": 0.9}, [0, 0.5, 0.15, 0.3]),
        ({"top_p": 0.01}, [0, 1.0, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1.0, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_frequencies(options, weights):
    keys = token_keys([(0, 0)], 40_000)[:, 0]
    weights = torch.as_tensor(weights)
    tokens = choose(PROBABILITIES.log().expand(len(keys), 4), keys, SamplingConfig(**options))
    shares = tokens.bincount(minlength=4) / len(keys)
    torch.testing.assert_close(shares, weights / weights.sum(), atol=0.01, rtol=0)
    assert torch.equal(shares == 0, weights == 0)


@pytest.mark.parametrize("options", [{"top_p": 2}, {"temperature": -1}, {"guidance": torch.nan}])
def test_impossible_settings_are_refused(options):
    with pytest.raises(ModelError, match=next(iter(options))):
        SamplingConfig(**options)
