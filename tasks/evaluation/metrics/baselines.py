"""What can be had without training a network, which a model must beat to be worth anything.

Codes are [images, cells], and latents [images, rows, columns, channels]. Each function gives one
value for each image.
"""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

_MAX_WORDS = 256
_MAX_PROBES = 1024


def frequency_losses(train: np.ndarray, held_out: np.ndarray, num_codes: int) -> np.ndarray:
    """The losses, in nats a cell, of a model that knows only how often each code occurs."""
    return -np.log(_frequencies(train, num_codes))[held_out].mean(1)


def word_gains(codes: np.ndarray, captions: Sequence[str], num_codes: int) -> np.ndarray:
    """The caption gains, in nats an image, of counting how often each code occurs with each word.

    They show how much the captions say about the images, whatever a trained model makes of them.
    Each image is left out of its own counts, and its wrong caption is that of the image before it.
    """
    words = [set(re.findall(r"\w+", each.lower())) for each in captions]
    commonest = Counter(word for each in words for word in sorted(each)).most_common(_MAX_WORDS)
    # A rare word says little, so each word's counts start from the overall frequencies.
    prior = num_codes * _frequencies(codes, num_codes)
    counts = {}
    for word, _ in commonest:
        with_word = codes[[word in each for each in words]]
        counts[word] = prior + np.bincount(with_word.ravel(), minlength=num_codes)
    totals = {word: each.sum() for word, each in counts.items()}

    def loss(row: int, caption: set[str]) -> float:
        cells = codes[row]
        own = np.bincount(cells)[cells]
        chances = [
            (counts[word][cells] - own) / (totals[word] - len(cells))
            if word in words[row]
            else counts[word][cells] / totals[word]
            for word in sorted(caption & counts.keys())
        ]
        return -np.log(np.mean(chances or [prior[cells] / num_codes], axis=0)).sum()

    rows = range(min(len(codes), _MAX_PROBES))
    return np.array([loss(row, words[row - 1]) - loss(row, words[row]) for row in rows])


def linear_filter_losses(
    train: np.ndarray, clean: np.ndarray, noise: np.ndarray, sigmas: np.ndarray
) -> np.ndarray:
    """The flow-matching losses of a Wiener filter, which knows only the spectrum of `train`."""
    mean = train.mean((0, 1, 2))

    def spectrum(latent: np.ndarray) -> np.ndarray:
        return np.fft.fft2(latent, axes=(0, 1), norm="ortho")

    power = sum(np.abs(spectrum(each - mean)) ** 2 for each in train) / len(train)
    losses = []
    for latent, own_noise, sigma in zip(clean, noise, sigmas, strict=True):
        noisy = spectrum((1 - sigma) * (latent - mean) + sigma * own_noise)
        denoised = (1 - sigma) * power / ((1 - sigma) ** 2 * power + sigma**2) * noisy
        losses.append(np.mean(np.abs(denoised - spectrum(latent - mean)) ** 2) / sigma**2)
    return np.array(losses)


def _frequencies(codes: np.ndarray, num_codes: int) -> np.ndarray:
    counts = np.bincount(codes.ravel(), minlength=num_codes) + 1
    return counts / counts.sum()
