"""The transformer's objective: predict a picture's codes from its caption."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from infra.backends import Backend
from infra.manifest import Manifest
from infra.sheets import contact_sheet
from models.bundle import Bundle, load_tokenizer, load_vae, read_description
from models.config import SamplingConfig
from models.sampling import Sampler
from models.sequences import Example, Vocabulary, build_sequences
from models.transformer import Transformer
from models.weights import Locate
from tasks.config import DalleSettings
from tasks.training.datasets import Tokens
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
        tokens: Manifest,
        locate: Locate,
        settings: DalleSettings,
        prompts: Sequence[str],
        sampling: SamplingConfig,
        seed: int,
        backend: Backend,
    ) -> None:
        """`locate` finds the bundle's files, all but the transformer's weights."""
        description = read_description("transformer", locate)
        self._train, self._held_out = Tokens(tokens, "train"), Tokens(tokens, "eval")
        self._settings, self._sampling, self._seed = settings, sampling, seed
        self._backend = backend
        self._vocabulary = Vocabulary(**description["vocabulary"])
        self._tokenizer, self._vae = load_tokenizer(locate), load_vae(locate, backend.device)
        self._order = Order(self._train.shard_sizes, seed)
        self._text_length = description["longest_caption"] if backend.fixed_shapes else None
        self.prompts = list(prompts) or self._held_out_captions()
        self.num_samples = len(self._train)

    def batch(self, step: int, rows: range, progress: float) -> Inputs:
        settings, size = self._settings, self._settings.train.batch_size
        samples = self._train[self._order[[step * size + row for row in rows]]]
        # Drawn for the whole batch, so that a row's luck does not depend on who loads it.
        luck = np.random.default_rng([self._seed, _CHOICES_STREAM, step]).random((size, 2))[rows]
        examples = []
        for (codes, captions), (choice, keep) in zip(samples, luck, strict=True):
            if keep < settings.caption_dropout:
                examples.append(Example("text_to_image", (), codes))
            else:
                examples.append(self._example(codes, captions[int(choice * len(captions))]))
        return (build_sequences(examples, self._vocabulary, self._text_length),)

    def held_out(self, model: Model, count: int, shuffled: bool = False) -> dict[str, float]:
        """With `shuffled`, each picture gets another sample's caption."""
        samples = self._held_out.spread(count)
        donors = np.roll(samples, 1, 0) if shuffled else samples

        def inputs(rows: np.ndarray) -> Inputs:
            pairs = zip(self._held_out[samples[rows]], self._held_out[donors[rows]], strict=True)
            examples = [self._example(codes, captions[0]) for (codes, _), (_, captions) in pairs]
            return (build_sequences(examples, self._vocabulary, self._text_length),)

        return mean_losses(model, inputs, len(samples), self._settings.train, self._backend)

    def preview(self, model: Model) -> Image.Image:
        return self.sample_sheet(model, _PREVIEWS_PER_PROMPT, columns=5)

    def sample_sheet(self, model: Model, n: int, columns: int = 1) -> Image.Image:
        assert isinstance(model, Transformer)
        sampler = Sampler(model, self._text_length, self._backend.end_step)
        bundle = Bundle(self._vae, sampler, self._tokenizer, self._sampling, self._backend.autocast)
        pictures = bundle.generate(self.prompts, n, seed=self._seed)
        rows = [(prompt, pictures[k * n : (k + 1) * n]) for k, prompt in enumerate(self.prompts)]
        return contact_sheet(rows, columns)

    def _example(self, codes: np.ndarray, caption: str) -> Example:
        (text,) = self._tokenizer.encode([caption])
        return Example("text_to_image", text, codes, self._settings.text_loss_weight)

    def _held_out_captions(self) -> list[str]:
        samples = self._held_out[self._held_out.spread(20 * _DEFAULT_PROMPTS)]
        distinct = dict.fromkeys(captions[0] for _, captions in samples)
        return sorted(list(distinct)[:_DEFAULT_PROMPTS])
