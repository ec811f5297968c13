"""A generator's objective: its training batches, its held-out losses and its previews."""

import functools
import statistics
from dataclasses import replace

import numpy as np
from PIL import Image

from infra.devices.backends import Backend
from infra.sheets import contact_sheet
from infra.storage.manifest import Manifest
from models.bundle import Bundle
from models.examples import Example
from models.interfaces import Generator, TextEncoder
from models.io.loading import ModelFiles
from models.tasks import TASKS
from tasks.artifacts.bundles import locator
from tasks.inference.on_mesh import bundle_on
from tasks.stages.train_dalle.aids import Aids
from tasks.stages.train_dalle.config import DalleSpec
from tasks.stages.train_dalle.mixture import Mixture
from tasks.training.data.batch_order import BatchOrder
from tasks.training.data.datasets import TokenDataset
from tasks.training.objective import means, sample_losses
from tasks.training.step import Inputs

_CAPTIONS_LOOKED_AT = 200
# Each use of randomness has a stream of its own, whose number is part of its seed. The order of
# samples has 0, 1 and 7, a generator's own noise has 4, and dropout has 6.
_CHOICES_STREAM = 2
_MIRROR_STREAM = 3
_TEXT_STREAM = 5


class DalleObjective:
    def __init__(
        self,
        tokens: Manifest,
        stored: Manifest,
        tokenizer: TextEncoder,
        spec: DalleSpec,
        backend: Backend,
        model: Generator,
        longest_caption: int,
        aids: Aids,
    ) -> None:
        """`stored` names the bundle's files, all but the generator's weights."""
        self.train_set = train = TokenDataset(tokens, "train", model.spec.latents)
        self.held_out_set = held_out = TokenDataset(tokens, "eval", model.spec.latents)
        self.config = spec.stage.train
        self._sampling = spec.sampling
        self._seed = spec.seed
        self._backend = backend
        self._files = ModelFiles(locator(stored.files))
        self._evaluate = spec.evaluate
        self._tokenizer = tokenizer
        self._noise = spec.stage.text.encoder_noise
        self._mixture = Mixture(spec.stage, tokenizer)
        self._shares = spec.stage.tasks.shares()
        train.reads_pixels = any(TASKS[task].condition for task in self._mixture.tasks)
        self._order = BatchOrder(train, self.config.batch_size, spec.seed)
        length = longest_caption if backend.fixed_shapes else None
        self._inputs = functools.partial(model.inputs, text_length=length)
        shown = held_out if len(held_out) else train
        captions = [texts[0] for _, texts in shown[shown.spread(_CAPTIONS_LOOKED_AT)]]
        distinct = list(dict.fromkeys(captions))
        self.prompts = list(spec.evaluate.prompts) or sorted(distinct[: spec.evaluate.num_prompts])
        self._aids = aids
        self._period = 1 if aids.class_images is None else 2  # Every other step is the prior's.
        self.num_samples = self._period * self._order.num_samples
        self._bundles: dict[Generator, Bundle] = {}
        # One at a time, since a caption's states may take megabytes.
        cost = model.estimate(statistics.fmean(len(*tokenizer.encode([each])) for each in captions))
        self._reads_original_size = model.spec.family.reads_original_size
        self.tokens_per_sample = cost.tokens
        self.flops_per_sample = cost.flops

    def batch(self, step: int, rows: range, progress: float) -> Inputs:
        """Return the model's inputs for these rows of a step's batch, which all hosts share."""
        size = self.config.batch_size
        turn, is_priors = divmod(step, self._period)
        if is_priors:
            return self._inputs([self._class_example(step, row, turn * size + row) for row in rows])
        # `rows` are places in the batch. A sample is a shard and a place in that shard's index.
        samples = self._order.samples(turn, rows)
        # Drawn for the whole batch, so that a row's choices do not depend on who loads it.
        uniforms = np.random.default_rng([self._seed, _CHOICES_STREAM, step]).random((size, 3))
        is_mirrored = np.random.default_rng([self._seed, _MIRROR_STREAM, step]).integers(
            2, size=size
        )
        examples = []
        for row, sample in zip(rows, samples, strict=True):
            dataset = self.train_set
            if is_mirrored[row] and dataset.mirror:
                dataset = dataset.mirror
            ((latents, captions),) = dataset[sample[None]]
            pixels = functools.partial(dataset.pixels, sample)
            example = self._mixture.draw(latents, captions, pixels, uniforms[row])
            key = (self._seed, step, row)
            text = self._tokenizer.with_noise(example.text, self._noise, (_TEXT_STREAM, *key))
            original = dataset.original_size(sample) if self._reads_original_size else None
            example = replace(example, text=text, noise_key=key, original_size=original)
            weights = self._aids.loss_weights(dataset.id_of(sample), dataset is not self.train_set)
            examples.append(replace(example, loss_weights=weights))
        return self._inputs(examples)

    def weight(self, step: int) -> float:
        turn, is_priors = divmod(step, self._period)
        return self._aids.settings.prior.weight if is_priors else self._order.weight(turn)

    def _class_example(self, step: int, row: int, position: int) -> Example:
        """The class images are in a random order already, so they are taken in turn."""
        latents = self._aids.class_images
        assert latents is not None
        (text,) = self._tokenizer.encode([self._aids.class_prompt])
        own = np.array(latents[position % len(latents)])
        return Example("text_to_image", text, own, noise_key=(self._seed, step, row))

    def held_out(self, model: Generator, count: int, task: str | None = None) -> dict[str, float]:
        """Return the mean held-out losses of a task, which is drawing unless another is named.

        Where `patience` chooses the weights by "loss", that one is averaged over all the tasks.
        """
        if task or not self.config.patience:
            return means(self.held_out_losses(model, count, task or "text_to_image"))
        found = {each: self.held_out(model, count, each) for each in self._shares}
        loss = sum(share * found[each]["loss"] for each, share in self._shares.items())
        return found["text_to_image"] | {"loss": loss}

    def held_out_losses(
        self, model: Generator, count: int, task: str = "text_to_image", shuffled: bool = False
    ) -> dict[str, np.ndarray]:
        """Return each sample's losses. With `shuffled`, an image gets another one's caption."""
        dataset = self.held_out_set
        samples = dataset.spread(count)
        donors = np.roll(samples, 1, 0) if shuffled else samples

        def inputs(rows: np.ndarray) -> Inputs:
            examples = []
            found = zip(samples[rows], dataset[samples[rows]], dataset[donors[rows]], strict=True)
            for sample, (latents, _), (_, captions) in found:
                pixels = functools.partial(dataset.pixels, sample)
                examples.append(self._mixture.example(task, latents, captions[0], pixels))
            return self._inputs(examples)

        return sample_losses(model, inputs, dataset.buckets_of(samples), self.config, self._backend)

    def preview(self, model: Generator) -> Image.Image:
        return contact_sheet(self.samples(model, self._evaluate.preview_samples), columns=5)

    def samples(self, model: Generator, n: int) -> list[tuple[str, list[Image.Image]]]:
        bundle = self.bundle(model)
        size = self._evaluate.batch_size
        images = bundle.generate(self.prompts, n, seed=self._seed, batch_size=size)
        return [(prompt, images[k * n : (k + 1) * n]) for k, prompt in enumerate(self.prompts)]

    def bundle(self, model: Generator) -> Bundle:
        """Join the model with its autoencoder. Beside a large base, that is not kept loaded."""
        bundle = self._bundles.get(model) or bundle_on(
            self._backend, model, self._files, self._sampling, self._tokenizer
        )
        if not model.CAN_BE_QUANTIZED:
            self._bundles[model] = bundle
        return bundle
