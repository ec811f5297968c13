"""What surrounds the TPU's attention kernel. The kernel itself needs a TPU."""

import functools

import torch
import torch.nn.functional as F

from infra.backends.flash import in_whole_blocks
from models.sequences import build_sequences
from tests.models.tiny import VOCABULARY, examples, transformer


def test_a_kernel_gets_whole_blocks_and_changes_nothing():
    lengths = []

    def kernel(query, key, value, causal, sm_scale):
        lengths.append(query.shape[2])
        return F.scaled_dot_product_attention(query, key, value, is_causal=causal, scale=sm_scale)

    model, batch = transformer(), build_sequences(examples([2, 5]), VOCABULARY, 6)
    plain = model(batch)
    model.attend_with(functools.partial(in_whole_blocks, kernel))
    torch.testing.assert_close(model(batch), plain)
    assert lengths == [512, 512]
