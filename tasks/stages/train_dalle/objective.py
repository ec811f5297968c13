"""The transformer's objective: predict codes from captions and conditions, and the reverse."""

import functools
import statistics
from dataclasses import replace

import numpy as np
from PIL import Image

from infra.devices.backends import Backend
from infra.sheets import contact_sheet
from models.bundle import Bundle
from models.interfaces import Generator, TextEncoder
from models.io.weights import Locate
from models.sequences import EncodedText, Example
from models.tasks import TASKS
from models.text.frozen import with_noise
from tasks.inference.on_mesh import bundle_on
from tasks.stages.train_dalle.config import DEFAULT_PROMPTS, DalleSpec
from tasks.stages.train_dalle.mixture import Mixture
from tasks.training.data.datasets import TokenDataset
from tasks.training.data.shuffle import Shuffle
from tasks.training.objective import means, sample_losses
from tasks.training.step import Inputs

_CAPTIONS_LOOKED_AT = 200
_PREVIEWS_PER_PROMPT = 2
# The order of samples uses 0 and 1, and a generator's own noise 4.
_CHOICES_STREAM, _MIRROR_STREAM, _TEXT_STREAM = 2, 3, 5


class DalleObjective:
    def __init__(
        self,
        train: TokenDataset,
        held_out: TokenDataset,
        locate: Locate,
        tokenizer: TextEncoder,
        spec: DalleSpec,
        backend: Backend,
        model: Generator,
        longest_caption: int,
    ) -> None:
        """`locate` finds the bundle's files, all but the transformer's weights."""
        self._train, self._held_out = train, held_out
        self.config, self._sampling, self._seed = spec.stage.train, spec.sampling, spec.seed
        self._backend, self._locate, self._evaluate = backend, locate, spec.evaluate
        self._tokenizer, self._noise = tokenizer, spec.stage.text.encoder_noise
        self._mixture = Mixture(spec.stage, tokenizer)
        self._shares = spec.stage.tasks.shares()
        train.reads_pixels = any(TASKS[task].condition for task in self._mixture.tasks)
        self._order = Shuffle(train.shard_sizes, spec.seed)
        length = longest_caption if backend.fixed_shapes else None
        self._inputs = functools.partial(model.inputs, text_length=length)
        captions = [texts[0] for _, texts in held_out[held_out.spread(_CAPTIONS_LOOKED_AT)]]
        distinct = list(dict.fromkeys(captions))
        self.prompts = list(spec.evaluate.prompts) or sorted(distinct[:DEFAULT_PROMPTS])
        self.num_samples = len(train)
        self._bundles: dict[Generator, Bundle] = {}
        cost = model.estimate(statistics.fmean(map(len, tokenizer.encode(captions))))
        self.tokens_per_sample, self.flops_per_sample = cost.tokens, cost.flops

    def batch(self, step: int, rows: range, progress: float) -> Inputs:
        size = self.config.batch_size
        self._train.prefetch(self._order.upcoming_shards(step * size))
        samples = self._order[[step * size + row for row in rows]]
        # Drawn for the whole batch, so that a row's uniforms do not depend on who loads it.
        batch_uniforms = np.random.default_rng([self._seed, _CHOICES_STREAM, step]).random(
            (size, 3)
        )[rows]
        sides = np.random.default_rng([self._seed, _MIRROR_STREAM, step]).integers(2, size=size)
        examples = []
        for sample, uniforms, side in zip(samples, batch_uniforms, sides[rows], strict=True):
            tokens = self._train.mirror if side and self._train.mirror else self._train
            (found,), pixels = tokens[sample[None]], functools.partial(tokens.pixels, sample)
            examples.append(self._mixture.draw(*found, pixels, uniforms))
        pairs = zip(examples, rows, strict=True)
        return self._inputs([self._seeded(each, (self._seed, step, row)) for each, row in pairs])

    def _seeded(self, example: Example, draw: tuple[int, ...]) -> Example:
        if isinstance(text := example.text, EncodedText) and self._noise:
            text = with_noise(text, self._noise, np.random.default_rng([_TEXT_STREAM, *draw]))
        return replace(example, text=text, draw=draw)

    def held_out(self, model: Generator, count: int, task: str | None = None) -> dict[str, float]:
        """By default of drawing. A "loss" that chooses the weights is over every task."""
        if task or not self.config.patience:
            return means(self.held_out_losses(model, count, task or "text_to_image"))
        found = {each: self.held_out(model, count, each) for each in self._shares}
        loss = sum(share * found[each]["loss"] for each, share in self._shares.items())
        return found["text_to_image"] | {"loss": loss}

    def held_out_losses(
        self, model: Generator, count: int, task: str = "text_to_image", shuffled: bool = False
    ) -> dict[str, np.ndarray]:
        """With `shuffled`, each image gets another sample's caption."""
        dataset = self._held_out
        samples = dataset.spread(count)
        donors = np.roll(samples, 1, 0) if shuffled else samples

        def inputs(rows: np.ndarray) -> Inputs:
            found = zip(samples[rows], dataset[samples[rows]], dataset[donors[rows]], strict=True)
            examples = [
                self._mixture.example(task, codes, texts[0], functools.partial(dataset.pixels, at))
                for at, (codes, _), (_, texts) in found
            ]
            return self._inputs(examples)

        return sample_losses(model, inputs, len(samples), self.config, self._backend)

    def preview(self, model: Generator) -> Image.Image:
        return contact_sheet(self.samples(model, _PREVIEWS_PER_PROMPT), columns=5)

    def samples(self, model: Generator, n: int) -> list[tuple[str, list[Image.Image]]]:
        bundle, size = self.bundle(model), self._evaluate.batch_size
        images = bundle.generate(self.prompts, n, seed=self._seed, batch_size=size)
        return [(prompt, images[k * n : (k + 1) * n]) for k, prompt in enumerate(self.prompts)]

    def bundle(self, model: Generator) -> Bundle:
        if model not in self._bundles:
            parts = self._locate, self._sampling, self._tokenizer
            self._bundles[model] = bundle_on(self._backend, model, *parts)
        return self._bundles[model]
