"""Blocks that are compiled for training, in a process that has imported torch_xla."""

import functools

import pytest
import torch

from infra.devices.backends import base


@pytest.mark.slow
def test_lengths_of_caption_share_a_compilation_whatever_torch_xla_has_set(monkeypatch):
    graphs = []

    def compiler(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=compiler))
    forward = base._compiled_for_training(lambda x: x.sin() + 1)
    with torch._dynamo.config.patch(automatic_dynamic_shapes=False):
        for length in range(2, 7):
            forward(torch.ones(length))
    assert len(graphs) == 2  # One for the first length, and one for any other.
