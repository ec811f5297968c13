"""What makes decoding quick on one device, once a model's weights no longer change."""

from collections.abc import Callable

import torch
from torch import nn

from .transformer import Transformer

Step = Callable[[], None]
Capture = Callable[[Step], Step]
"""Takes a step once, and returns something that takes it again without running its Python."""


def has_bfloat16(device: torch.device) -> bool:
    """Without it in hardware, float32 is both faster and safer than emulating it."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def prepare_for_decoding(model: Transformer) -> None:
    if has_bfloat16(next(model.parameters()).device):  # Autocast would do this for every token.
        for module in model.modules():
            if isinstance(module, nn.Linear):
                module.bfloat16()


def cuda_graph(step: Step) -> Step:
    """A token is hundreds of small kernels, whose launches take longer than they do."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()  # For real, and so that libraries set themselves up.
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        step()  # Recorded, and not run.
    return graph.replay
