"""Integrating the flow from noise to an image. The noise depends on each image's key alone."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...config import SamplingConfig
from ...examples import Example, NoiseKey, contrasts
from ...interfaces import Sampler, Start
from ..progress import track
from .batches import build_prompts, noise_shift


def schedule(steps: int, strength: float, shift: float) -> Tensor:
    """Return [steps, 3]: each step's sigma, the share of it that is then left, and its momentum.

    The momentum is that of DPM-Solver++(2M) (Lu et al., 2022), which extrapolates the predicted
    image from the step before. The first step has none, nor has the last, whose log-SNR is endless.
    """
    logits = torch.linspace(strength, 0, steps + 1, dtype=torch.float64).logit() + shift
    sigmas = logits.sigmoid()
    gaps = -logits.diff()
    momenta = torch.zeros_like(gaps)
    momenta[1:-1] = gaps[1:-1] / gaps[:-2] / 2
    return torch.stack([sigmas[:-1], sigmas[1:] / sigmas[:-1], momenta], -1).float()


class FlowSampler(Sampler):
    """Denoises whole images in steps, all of which have the same shapes."""

    @torch.no_grad()
    def images(
        self,
        examples: Sequence[Example],
        keys: Sequence[NoiseKey],
        config: SamplingConfig,
        start: Start | None = None,
    ) -> Tensor:
        latents = self.spec.latents
        if start is None:
            shape = (len(examples), *self.spec.grid_of(examples[0]))
            start = Start(
                torch.from_numpy(latents.zeros(*shape)), torch.zeros(shape, dtype=torch.bool)
            )
        unwanted = contrasts(examples, config.guidance)
        copies = (2 if unwanted else 1, 1, 1, 1)  # The unwanted prompts ride in the same batch.
        prompts = build_prompts([*examples, *unwanted], self.spec, self.runtime.text_length)
        original = torch.from_numpy(latents.to_floats(start.latents.numpy()))
        steps = schedule(config.steps, start.strength, noise_shift(self.spec))
        x = original.lerp(config.temperature * _noise(keys, original.shape[1:]), steps[0, 0])
        prompts, original, x, kept = self.to_device((prompts, original, x, start.kept[..., None]))
        previous = torch.zeros_like(x)
        for numbers in track(steps):
            sigma, left, momentum = numbers.to(self.device)  # Tensors are not compiled in.
            noisy = torch.where(kept, original, x).repeat(copies)
            clean = self.model.denoise(
                noisy, sigma.expand(len(noisy)), kept.repeat(copies), prompts
            )
            if unwanted:
                wanted, contrast = clean.chunk(2)
                clean = self.model.clip(contrast + config.guidance * (wanted - contrast))
            x = left * x + (1 - left) * (clean + momentum * (clean - previous))
            previous = clean
            self.runtime.end_step()
        drawn = torch.from_numpy(latents.from_floats(self.runtime.fetch(x).numpy()))
        drawn[start.kept] = start.latents[start.kept].to(drawn.dtype)
        return drawn


def _noise(keys: Sequence[NoiseKey], shape: Sequence[int]) -> Tensor:
    generators = (np.random.default_rng([seed % 2**64, *rest]) for seed, *rest in keys)
    return torch.from_numpy(np.stack([g.standard_normal(shape, np.float32) for g in generators]))
