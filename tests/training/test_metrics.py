import math

import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from tasks.evaluation.metrics.reconstruction import ReconstructionMetrics


def test_psnr_and_ssim_agree_with_scikit_image():
    torch.manual_seed(0)
    images = torch.randint(256, (5, 20, 20, 3)).to(torch.uint8)
    noise = torch.randn(5, 20, 20, 3) * torch.tensor([1, 5, 20, 40, 80]).view(5, 1, 1, 1)
    copies = (images + noise).clamp(0, 255).to(torch.uint8)
    metrics = ReconstructionMetrics(num_codes=8)
    metrics.add(images[:2], copies[:2], torch.tensor([0, 0, 0, 0, 1, 1]))
    metrics.add(images[2:], copies[2:], torch.tensor([1, 1, 5, 5, 5, 5]))
    options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}
    pairs = zip(images.numpy(), copies.numpy(), strict=True)
    found = metrics.result()
    assert found.pop("psnr_error") > 0
    assert found == pytest.approx(
        {
            "psnr": peak_signal_noise_ratio(images.numpy(), copies.numpy()),
            "ssim": sum(structural_similarity(*pair, **options) for pair in pairs) / 5,
            "codes_used": 3,
            "code_usage": 3 / 8,
            "code_perplexity": 3,
        },
        abs=1e-4,
    )


def test_a_perfect_copy_of_a_tiny_image_has_finite_figures():
    metrics = ReconstructionMetrics(8)
    image = torch.zeros(1, 4, 4, 1, dtype=torch.uint8)
    metrics.add(image, image, torch.tensor([2]))
    assert all(map(math.isfinite, metrics.result().values()))
