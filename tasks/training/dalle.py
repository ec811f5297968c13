"""The transformer's objective: predict codes from captions and conditions, and the reverse."""

import functools
from collections.abc import Sequence

import numpy as np
from PIL import Image

from infra.backends import Backend
from infra.sheets import contact_sheet
from models.bundle import Bundle, load_tokenizer, load_vae, read_description
from models.config import SamplingConfig
from models.sampling import Sampler
from models.sequences import Vocabulary, build_sequences
from models.transformer import Transformer
from models.weights import Locate
from tasks.config import DalleSettings
from tasks.serving.pictures import Reader
from tasks.training.datasets import Tokens
from tasks.training.mixture import Mixture
from tasks.training.objective import mean_losses
from tasks.training.order import Order
from tasks.training.state import Model
from tasks.training.step import Inputs

_DEFAULT_PROMPTS = 10
_PREVIEWS_PER_PROMPT = 2
_CHOICES_STREAM = 2  # The order of samples uses 0 and 1.


class DalleObjective:
    def __init__(
        self,
        train: Tokens,
        held_out: Tokens,
        locate: Locate,
        settings: DalleSettings,
        prompts: Sequence[str],
        sampling: SamplingConfig,
        seed: int,
        backend: Backend,
    ) -> None:
        """`locate` finds the bundle's files, all but the transformer's weights."""
        description = read_description("transformer", locate)
        self._train, self._held_out = train, held_out
        self._config, self._sampling, self._seed = settings.train, sampling, seed
        self._backend, self._reader = backend, Reader.of(locate)
        self._vocabulary = Vocabulary(**description["vocabulary"])
        self._tokenizer, self._vae = load_tokenizer(locate), load_vae(locate, backend.device)
        self._mixture = Mixture(settings, self._tokenizer)
        self._order = Order(train.shard_sizes, seed)
        self._text_length = description["longest_caption"] if backend.fixed_shapes else None
        self.prompts = list(prompts) or self._held_out_captions()
        self.num_samples = len(train)

    def batch(self, step: int, rows: range, progress: float) -> Inputs:
        size = self._config.batch_size
        samples = self._order[[step * size + row for row in rows]]
        # Drawn for the whole batch, so that a row's luck does not depend on who loads it.
        lucks = np.random.default_rng([self._seed, _CHOICES_STREAM, step]).random((size, 3))[rows]
        examples = [
            self._mixture.draw(*found, functools.partial(self._train.pixels, sample), luck)
            for sample, found, luck in zip(samples, self._train[samples], lucks, strict=True)
        ]
        return (build_sequences(examples, self._vocabulary, self._text_length),)

    def held_out(
        self, model: Model, count: int, task: str = "text_to_image", shuffled: bool = False
    ) -> dict[str, float]:
        """With `shuffled`, each picture gets another sample's caption."""
        dataset = self._held_out
        samples = dataset.spread(count)
        donors = np.roll(samples, 1, 0) if shuffled else samples

        def inputs(rows: np.ndarray) -> Inputs:
            found = zip(samples[rows], dataset[samples[rows]], dataset[donors[rows]], strict=True)
            examples = [
                self._mixture.example(task, codes, texts[0], functools.partial(dataset.pixels, at))
                for at, (codes, _), (_, texts) in found
            ]
            return (build_sequences(examples, self._vocabulary, self._text_length),)

        return mean_losses(model, inputs, len(samples), self._config, self._backend)

    def preview(self, model: Model) -> Image.Image:
        return self.sample_sheet(model, _PREVIEWS_PER_PROMPT, columns=5)

    def sample_sheet(self, model: Model, n: int, columns: int = 1) -> Image.Image:
        pictures = self.bundle(model).generate(self.prompts, n, seed=self._seed)
        rows = [(prompt, pictures[k * n : (k + 1) * n]) for k, prompt in enumerate(self.prompts)]
        return contact_sheet(rows, columns)

    def bundle(self, model: Model) -> Bundle:
        assert isinstance(model, Transformer)
        sampler = Sampler(model, self._text_length, self._backend.end_step)
        parts = (self._vae, sampler, self._tokenizer, self._reader)
        return Bundle(*parts, self._mixture.tasks, self._sampling, self._backend.autocast)

    def _held_out_captions(self) -> list[str]:
        samples = self._held_out[self._held_out.spread(20 * _DEFAULT_PROMPTS)]
        distinct = dict.fromkeys(captions[0] for _, captions in samples)
        return sorted(list(distinct)[:_DEFAULT_PROMPTS])
