"""How well latents can be denoised without a network."""

import numpy as np

from .batches import LEAST_SIGMA, Batch


def linear_filter_losses(train: np.ndarray, batch: Batch) -> np.ndarray:
    """Return the losses of a Wiener filter, which knows only the spectrum of the floats `train`."""
    mean = train.mean((0, 1, 2))

    def spectrum(values: np.ndarray) -> np.ndarray:
        return np.fft.fft2(values, axes=(0, 1), norm="ortho")

    power = sum(np.abs(spectrum(each - mean)) ** 2 for each in train) / len(train)
    losses = []
    for clean, noise, sigma in zip(
        batch.clean.numpy(), batch.noise.numpy(), batch.sigma.numpy(), strict=True
    ):
        signal = spectrum(clean - mean)
        noisy = (1 - sigma) * signal + sigma * spectrum(noise)
        denoised = (1 - sigma) * power / ((1 - sigma) ** 2 * power + sigma**2) * noisy
        losses.append(np.mean(np.abs(denoised - signal) ** 2) / max(sigma, LEAST_SIGMA) ** 2)
    return np.array(losses)
