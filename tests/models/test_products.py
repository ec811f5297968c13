import functools

import pytest
import torch
import torch.nn.functional as F

from models.layers import eager_cpu
from models.layers.onednn import linear_in_few_shapes


@pytest.mark.parametrize("shape", [(64, 24), (70, 24), (3, 50, 24)])
def test_the_quick_product_equals_the_plain_one_both_ways(shape):
    torch.manual_seed(0)
    x, weight = (torch.randn(each, requires_grad=True) for each in (shape, (40, 24)))
    gradient = torch.randn(*shape[:-1], 33)
    results = []
    for product in (linear_in_few_shapes, F.linear):
        y = product(x, weight[:33])
        results.append([y, *torch.autograd.grad(y, (x, weight), gradient)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5)


def gradients(function, *inputs):
    inputs = [each.clone().requires_grad_() for each in inputs]
    result = function(*(each * 1 for each in inputs))
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
    return result.detach().clone(), *torch.autograd.grad(result, inputs, weights)


@pytest.mark.parametrize("length", [1, 30, 112, 113, 300])
def test_blocked_attention_equals_torchs(length):
    inputs = torch.randn(3, 2, length, 3, 16).transpose(2, 3)
    ours = gradients(lambda *each: eager_cpu.causal_attention(*each, 0.4), *inputs)
    plain = functools.partial(F.scaled_dot_product_attention, is_causal=True, scale=0.4)
    torch.testing.assert_close(ours, gradients(plain, *inputs), atol=1e-4, rtol=1e-4)


def test_cross_entropy_in_place_equals_torchs():
    logits, targets = 30 * torch.randn(9, 1001), torch.randint(1001, [9])
    ours = gradients(lambda x: eager_cpu.cross_entropy(x, targets), logits)
    plain = gradients(lambda x: F.cross_entropy(x, targets, reduction="none"), logits)
    torch.testing.assert_close(ours, plain)
