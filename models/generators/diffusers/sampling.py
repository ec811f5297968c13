"""Drawing with a pipeline's own scheduler, so that an image is the one that its library draws."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...config import SamplingConfig
from ...errors import ModelError
from ...examples import Example, NoiseKey, contrasts
from ...interfaces import Sampler, Start, draw_in_pieces
from ...io import lora
from ...io.progress import track
from .extrapolation import Predictions, computed_steps


class PipelineSampler(Sampler):
    @torch.no_grad()
    def images(
        self,
        examples: Sequence[Example],
        keys: Sequence[NoiseKey],
        config: SamplingConfig,
        start: Start | None = None,
    ) -> Tensor:
        """Draw latents. Image i of seed s has the noise of torch's generator at the seed s + i."""
        if config.adapter_strength != 1 and not self.spec.lora:
            raise ModelError("This model has no adapter. Leave adapter_strength out.")
        size = self.model.images_in_a_pass(self.spec.grid_of(examples[0]))
        return draw_in_pieces(self._draw, size, examples, keys, config, start)

    def _draw(
        self,
        examples: Sequence[Example],
        keys: Sequence[NoiseKey],
        config: SamplingConfig,
        start: Start | None,
    ) -> Tensor:
        family = self.model.family
        grid = self.spec.grid_of(examples[0])
        generators = [torch.Generator().manual_seed(sum(key) % 2**64) for key in keys]
        shape = self.spec.latents.channels, *grid
        noise = torch.stack([torch.randn(shape, generator=each) for each in generators])
        noise = noise.to(self.device)
        wanted = self._prompts(examples)
        others = contrasts(examples, config.guidance)
        unwanted = self._prompts(others) if others else None

        # An image that is given skips the noisiest steps, in proportion to its strength.
        scheduler = self.model.scheduler()
        family.set_timesteps(scheduler, config.steps, grid)
        if not scheduler.timesteps.isfinite().all():
            raise ModelError(f"A {family.noun} needs more than {config.steps} step.")
        num_steps = max(1, round(config.steps * (start.strength if start else 1)))
        first = (config.steps - num_steps) * scheduler.order
        times = scheduler.timesteps[first:]
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(first)
        x = noise * getattr(scheduler, "init_noise_sigma", 1)
        if start:
            original = start.latents.to(self.device, torch.float32).movedim(-1, 1)
            kept = start.kept[:, None].to(self.device)
            x = family.add_noise(scheduler, original, noise, times[0]) if start.strength < 1 else x

        computed = computed_steps(len(times), config.extrapolate)
        predictions = Predictions()
        takes_noise = "generator" in inspect.signature(scheduler.step).parameters
        options = {"generator": generators} if takes_noise else {}
        scale_input = getattr(scheduler, "scale_model_input", lambda x, time: x)
        with lora.at_strength(self.model, config.adapter_strength):
            for number, time in enumerate(track(times)):
                if start and number:  # What is kept is the original, under this step's noise.
                    x = torch.where(kept, family.add_noise(scheduler, original, noise, time), x)
                inputs = scale_input(x, time), time.to(self.device).expand(len(x))
                if number in computed:
                    predicted = self.model.predict(*inputs, wanted)
                    if unwanted:
                        contrast = self.model.predict(*inputs, unwanted)
                        predicted = family.guide(predicted, contrast, config.guidance)
                    predictions.add(time.item(), predicted)
                else:
                    predicted = predictions.at(time.item())
                x = scheduler.step(predicted, time, x, **options).prev_sample
                self.runtime.end_step()
        if start:
            x = torch.where(kept, original, x)
        return self.runtime.fetch(x).movedim(1, -1)

    def _prompts(self, examples: Sequence[Example]) -> Any:
        return self.to_device(self.model.prompts(examples))
