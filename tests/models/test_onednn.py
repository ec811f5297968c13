"""The matrix product that training takes on AMD processors with AVX-512."""

import pytest
import torch
import torch.nn.functional as F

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
