"""How faithfully a VAE gives images back, and how much of any codebook it uses."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from models.latents import check_fits_float16
from tasks.evaluation.metrics.paired import standard_error

_WINDOW = 11
_SIGMA = 1.5
_C1 = (0.01 * 255) ** 2
_C2 = (0.03 * 255) ** 2
_MAX_PSNR = 100.0  # For a perfect copy, since infinity is not JSON.


def psnr(mean_squared_error: float) -> float:
    if not mean_squared_error:
        return _MAX_PSNR
    return min(_MAX_PSNR, 10 * math.log10(255**2 / mean_squared_error))


def ssim(first: Tensor, second: Tensor) -> Tensor:
    """The structural similarity (Wang et al., 2004) of each pair of uint8 images."""
    x, y = (each.movedim(-1, 1).flatten(0, 1)[:, None].float() for each in (first, second))
    size = min(_WINDOW, *x.shape[2:])
    bell = (-((torch.arange(size) - (size - 1) / 2) ** 2) / (2 * _SIGMA**2)).softmax(0)

    def blur(z: Tensor) -> Tensor:
        return F.conv2d(F.conv2d(z, bell.view(1, 1, -1, 1)), bell.view(1, 1, 1, -1))

    mean_x = blur(x)
    mean_y = blur(y)
    squares = mean_x**2 + mean_y**2
    product = mean_x * mean_y
    light = (2 * product + _C1) / (squares + _C1)
    structure = (2 * (blur(x * y) - product) + _C2) / (blur(x * x + y * y) - squares + _C2)
    return (light * structure).reshape(len(first), -1).mean(1)


class ReconstructionMetrics:
    def __init__(self, num_codes: int) -> None:
        """`num_codes` is 0 if the latents are not codes."""
        self._num_codes = num_codes
        self._codes: list[Tensor] = []
        self._squared_errors: list[float] = []
        self._similarities: list[float] = []

    def add(self, images: Tensor, copies: Tensor, latents: Tensor) -> None:
        self._squared_errors += (images.double() - copies).square().mean((1, 2, 3)).tolist()
        self._similarities += ssim(images, copies).tolist()
        if self._num_codes:
            self._codes.append(latents.flatten())
        else:  # Decoding would turn NaN into pixels without a word.
            check_fits_float16(latents.numpy())

    def loss(self) -> float:
        """Return the mean squared error on a scale from -1 to 1, as training has it."""
        return float(np.mean(self._squared_errors)) / 127.5**2

    def result(self) -> dict[str, float]:
        """PSNR is of the pooled squared error. Usage is of the codes that could have appeared."""
        errors = np.array(self._squared_errors)
        # A small relative change in the squared error is 10 / ln 10 times as many decibels.
        relative_error = standard_error(errors) / errors.mean() if errors.any() else 0.0
        metrics = {
            "psnr": psnr(errors.mean()),
            "psnr_error": float(10 / math.log(10) * relative_error),
            "ssim": float(np.mean(self._similarities)),
        }
        if not self._num_codes:
            return metrics
        codes = torch.cat(self._codes)
        counts = codes.unique(return_counts=True)[1]
        return metrics | {
            "codes_used": len(counts),
            "code_usage": len(counts) / min(self._num_codes, len(codes)),
            "code_perplexity": torch.special.entr(counts / len(codes)).sum().exp().item(),
        }
