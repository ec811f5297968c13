"""Operations whose usual form goes wrong on some device, each in a form that does not."""

import torch
import torch.nn.functional as F
from torch import Tensor

_EPSILON = 1e-5


def has_bfloat16(device: torch.device) -> bool:
    """Whether a GPU has bfloat16 in hardware. Float32 is faster and safer than emulating it."""
    if device.type == "mps":  # Every macOS that torch runs on has it.
        return True
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def is_training_on_cpu(tensor: Tensor) -> bool:
    """Whether each operation on a tensor is run by itself on the CPU, and is differentiated."""
    return tensor.is_cpu and torch.is_grad_enabled() and not torch.compiler.is_compiling()


def for_products(x: Tensor) -> Tensor:
    """Narrow the input of several layers once. A CPU's autocast would do so for each of them."""
    is_narrowed = x.is_cpu and torch.is_autocast_enabled("cpu")
    return x.to(torch.get_autocast_dtype("cpu")) if is_narrowed else x


def without_autocast(tensor: Tensor) -> torch.autocast:
    """Switch autocast off on a tensor's GPU, or else on the CPU. The meta device has none."""
    kind = tensor.device.type
    return torch.autocast(kind if kind in ("cuda", "mps") else "cpu", enabled=False)


def layer_norm(x: Tensor, weight: Tensor | None = None) -> Tensor:
    """Normalise over the last dimension, without a bias.

    XLA lowers torch's own to a batch norm, which its partitioner does not split, so that every
    device would gather the whole batch.
    """
    weight = None if weight is None else weight.float()  # FSDP2 may have gathered it in 16 bits.
    if x.device.type != "xla":
        return F.layer_norm(x, x.shape[-1:], weight, eps=_EPSILON)
    centred = x.float() - x.float().mean(-1, keepdim=True)
    normal = centred * (centred.square().mean(-1, keepdim=True) + _EPSILON).rsqrt()
    return normal if weight is None else normal * weight


def channel_norm(x: Tensor) -> Tensor:
    """Normalise each place in [batch, channels, rows, columns], without a weight."""
    return layer_norm(x.movedim(1, -1)).movedim(-1, 1)


def enlarge(x: Tensor, factor: int) -> Tensor:
    """Enlarge bilinearly. XLA can compile torch's own interpolation only for some devices."""
    if factor == 1:
        return x
    if x.device.type != "xla":
        return F.interpolate(x, scale_factor=factor, mode="bilinear")

    def weights(size: int) -> Tensor:
        places = (torch.arange(size * factor, device=x.device) + 0.5) / factor - 0.5
        gaps = places.clamp(0, size - 1)[:, None] - torch.arange(size, device=x.device)
        return (1 - gaps.abs()).clamp(min=0)

    return weights(x.shape[-2]) @ x @ weights(x.shape[-1]).T


def floor_divide(codes: Tensor, divisor: int) -> Tensor:
    """Divide exactly. XLA divides in float32, where a whole quotient can come out too small."""
    if codes.device.type != "xla":
        return codes // divisor
    return ((codes - codes % divisor) / divisor).round().long()


def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    """Move channels into space. The result is channels-last, as torch's is only on the CPU."""
    if x.device.type == "cpu":
        return F.pixel_shuffle(x, factor)
    cells = x.movedim(1, -1).unflatten(-1, (-1, factor, factor)).permute(0, 1, 4, 2, 5, 3)
    return cells.contiguous().flatten(3, 4).flatten(1, 2).movedim(-1, 1)


def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    """Undo `pixel_shuffle`. The result is channels-last too."""
    if x.device.type == "cpu":
        return F.pixel_unshuffle(x, factor)
    cells = x.movedim(1, -1).unflatten(2, (-1, factor)).unflatten(1, (-1, factor))
    return cells.permute(0, 1, 3, 5, 2, 4).contiguous().flatten(3).movedim(-1, 1)
