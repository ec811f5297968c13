"""What makes decoding quick on one device."""

import platform
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.backends import mkldnn

from .lowering import has_bfloat16

_ROWS = 16
_WORTH_PACKING = 2**16  # Values in a weight.

Step = Callable[[], None]
Capture = Callable[[Step], Step]
"""Takes a step once, and returns something that takes it again without running its Python."""


class PackedLinear(nn.Module):
    """For a few rows, torch spends most of a product laying out the weight. This does it once."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _ROWS)
        self._bias = None if linear.bias is None else linear.bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")


def is_x86(device: torch.device) -> bool:
    return device.type == "cpu" and platform.machine() == "x86_64"


def prepare_for_decoding(model: nn.Module) -> None:
    """Give the linear layers the form in which this device decodes fastest, and cannot train."""
    device = next(model.parameters()).device
    can_pack = is_x86(device) and mkldnn.is_available()
    for name, module in list(model.named_modules()):
        if not isinstance(module, nn.Linear):
            continue
        if has_bfloat16(device):  # Autocast would do this for every token.
            module.bfloat16()
        elif can_pack and module.weight.numel() >= _WORTH_PACKING:
            model.set_submodule(name, PackedLinear(module))


def cuda_graph(step: Step) -> Step:
    """Record a step. A token is hundreds of kernels that take longer to launch than run."""
    side = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()  # This one really runs, which also lets libraries set themselves up.
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        step()  # This one is only recorded.
    return graph.replay
