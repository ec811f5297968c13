import pytest
import torch
import transformers

from models.text import encoders
from tasks.precompute.config import LatentsConfig
from tasks.precompute.latents import LatentsPlan, LatentsWorker
from tests.precompute.support import plain_loop

CAPTIONS = ["a red bird", "", "cat " * 600, "café 猫 on  a\nmat", "word " * 60, "dog"]


@pytest.fixture(scope="module")
def expected(t5, clip):
    rows = list(plain_loop(CAPTIONS, t5, clip))
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


@pytest.mark.parametrize("zero_padding", [False, True])
def test_latents_equal_a_plain_loop_within_float16_rounding(t5, clip, expected, zero_padding):
    worker = LatentsWorker(
        LatentsPlan.of(LatentsConfig(t5=t5, clip=clip, zero_padding=zero_padding))
    )
    arrays, cut = worker.encode(CAPTIONS)
    assert cut == {"cut_for_t5": 1, "cut_for_clip": 2}
    assert arrays.keys() == expected.keys()
    for name, wanted in expected.items():
        found = torch.from_numpy(arrays[name])
        if name.endswith("MASK"):
            assert torch.equal(found, wanted)
            continue
        if zero_padding and name.endswith("LATENTS"):
            mask = expected[name.replace("LATENTS", "ATTENTION_MASK")]
            wanted = wanted * mask[..., None]
            assert not found[~mask].any()
        assert found.dtype == torch.float16
        # Half a step of float16, and float32's own noise around zero.
        torch.testing.assert_close(found.float(), wanted, rtol=2**-11, atol=1e-5)


@pytest.mark.parametrize(("buckets", "distance"), [(32, 128), (8, 16), (16, 64), (64, 200)])
@pytest.mark.parametrize("family", ["T5", "UMT5"])
def test_padding_repeats_for_any_position_buckets(family, buckets, distance):
    config = getattr(transformers, f"{family}Config")(
        **{"vocab_size": 9, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2},
        relative_attention_num_buckets=buckets,
        relative_attention_max_distance=distance,
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}EncoderModel")(config).eval()
    tokens = torch.tensor([[3, 4, 5, 1] + [0] * 296])
    wanted = model(tokens, attention_mask=(tokens > 0).long()).last_hidden_state.detach()
    found = encoders.t5_latents(model, [[3, 4, 5, 1]], 300, 0, torch.float32, zero_padding=False)
    torch.testing.assert_close(found, wanted)
