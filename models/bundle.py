"""The bundle: a VAE, a generator, a text tokenizer and the image settings, as data only."""

import bisect
import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from . import conditions
from .config import SamplingConfig
from .errors import ModelError
from .examples import Example, NoiseKey, Text
from .interfaces import Autoencoder, Sampler, Start, TextEncoder
from .io.loading import ModelFiles, choose_device, create_generator
from .layers.lowering import has_bfloat16
from .limits import check_count, check_total
from .tasks import TASKS
from .text.frozen import EncodingTokenizer
from .windows import draw_in_windows

_log = logging.getLogger(__name__)

BATCH_SIZE = 32
STRENGTH = 0.6
"""Of image-to-image, by default."""
ImageInput = Image.Image | np.ndarray | bytes | str | Path
"""An image, its uint8 pixels, the content of its file, or the file's path."""
Item = TypeVar("Item")


class ImageReader(Protocol):
    """Brings any image to a model's size, as its training data were. Raises `ModelError`."""

    def pixels(self, image: ImageInput, halved: bool = False) -> np.ndarray: ...

    def edges(self, image: ImageInput) -> np.ndarray: ...

    def mask(self, mask: ImageInput, image: ImageInput) -> np.ndarray: ...


class _Original(NamedTuple):
    """An image that drawing starts from."""

    pixels: np.ndarray
    latents: Tensor
    drawn: np.ndarray  # bool [height, width]: the pixels that may change
    strength: float


class Bundle:
    """A trained model, ready to use. `tasks.load_bundle` opens one.

    A result depends on its own inputs, the seed and its index, and not on the rest of the batch.
    The drawing methods take `guidance` and `temperature`, and `steps` for a flow model or `top_k`
    and `top_p` for a transformer. Those left out are the ones that the model was registered with.
    """

    def __init__(
        self,
        vae: Autoencoder,
        sampler: Sampler,
        tokenizer: TextEncoder,
        reader: ImageReader,
        sampling: SamplingConfig,
        autocast: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        self._vae = vae
        self._sampler = sampler
        self._tokenizer = tokenizer
        self._reader = reader
        self._sampling = sampling
        self._autocast = autocast
        self._device = next(vae.parameters(), torch.empty(0)).device
        self.tasks = sampler.spec.tasks
        """What it was trained for, by the names in `dalle.tasks`."""
        self.caveats: dict[str, str] = {}
        """By task, a warning that evaluation found it no better than its baseline."""
        self._warned: set[str] = set()
        self.spec = sampler.spec
        self.height, self.width, _ = self.spec.autoencoder.image_shape
        self.size = self.height
        """The side of its images in pixels, or their height if they are not square."""
        self.denoises = self.spec.family.denoises
        """Whether it is a flow model, which takes `steps` and can start from an image."""

    @classmethod
    def open(
        cls, files: ModelFiles, reader: ImageReader, sampling: SamplingConfig, device: str = "auto"
    ) -> "Bundle":
        """Load the whole model onto one device."""
        where = choose_device(device)
        in_16_bits = has_bfloat16(where)
        generator = create_generator(files.spec).requires_grad_(False)
        generator.cast_frozen_weights(torch.bfloat16 if in_16_bits else torch.float32)
        files.weights().load_into(generator, where)
        return cls(
            files.load_autoencoder(where),
            generator.sampler_for_inference(),
            files.load_tokenizer(where),
            reader,
            sampling,
            lambda: torch.autocast(where.type, torch.bfloat16, enabled=in_16_bits),
        )

    def generate(
        self,
        prompts: str | Sequence[str],
        n: int = 1,
        *,
        seed: int = 0,
        best_of: int | None = None,
        edges: ImageInput | None = None,
        negative_prompt: str | None = None,
        image: ImageInput | None = None,
        mask: ImageInput | None = None,
        strength: float | None = None,
        batch_size: int = BATCH_SIZE,
        **sampling: float | None,
    ) -> list[Image.Image]:
        """Draw `n` images for each prompt, those of the first prompt first.

        With `best_of`, that many are drawn, and the `n` that `rank` likes most are kept, best
        first. `edges` is an image, or a map of thin lines, whose edges are to be followed. An
        image's `info` has its "index" among those drawn, and with `best_of` its "score". If the
        model did not read the prompt as it is, `info` also has what `reading` says.

        Guidance steers away from `negative_prompt`. With `image` and `mask`, what is white in the
        mask is drawn anew, and the rest of the image is kept. A flow model can also start from
        `image` under some noise: `strength` goes from just above 0 for a copy to 1 for pure noise,
        and is 0.6 by default, or 1 with a mask.
        """
        task = "text_to_image" if edges is None else "edges_to_image"
        self._require(task)
        count = check_count("n", n)
        config = self._settings(sampling)
        if best_of is not None:
            self._require("image_to_text")
            if (count := check_count("best_of", best_of)) < n:
                raise ModelError(f"Cannot keep {n} images out of {best_of}. Raise best_of.")
        prompts = [prompts] if isinstance(prompts, str) else prompts
        check_total(len(prompts) * count, self.height, self.width)
        condition = None
        if edges is not None:
            channels = self.spec.autoencoder.image["channels"]
            condition = conditions.from_edges(self._reader.edges(edges), channels)
        texts = self._tokenizer.encode(prompts)
        examples = [Example(task, text, condition=condition) for text in texts]
        if negative_prompt and not negative_prompt.isspace():
            if config.guidance <= 1:
                raise ModelError("A negative prompt has no effect unless guidance is above 1.")
            (unwanted,) = self._tokenizer.encode([negative_prompt])
            negative = Example(task, unwanted, condition=condition)
            examples = [replace(each, negative=negative) for each in examples]
        draw: Callable[..., Tensor] = self._sampler.images
        original = self._original(image, mask, strength)
        if original is not None:
            draw = functools.partial(self._redraw, original)
        latents = self._draw(draw, examples, count, seed, config, batch_size)
        readings = [self.reading(prompt) for prompt in prompts]
        notes: list[dict[str, Any]] = [
            {"index": index, **reading} for reading in readings for index in range(count)
        ]
        kept: Iterable[int] = range(len(latents))
        if best_of is not None:
            scores = self._scores(latents, [t for t in texts for _ in range(count)], batch_size)
            for note, score in zip(notes, scores, strict=True):
                note["score"] = score
            groups = _batches(kept, count)
            kept = [k for group in groups for k in sorted(group, key=lambda k: -scores[k])[:n]]
        return [self._decode(latents[k], notes[k], original) for k in kept]

    def caption(
        self, images: ImageInput | Iterable[ImageInput], *, batch_size: int = BATCH_SIZE
    ) -> list[str]:
        """A caption for each image: the likeliest token each time, until the model ends it."""
        self._require("image_to_text")
        greedy = SamplingConfig(temperature=0)
        limit = self._tokenizer.max_tokens
        captions: list[str] = []
        for batch in _batches(map(self._encode, _several(images)), batch_size):
            with self._autocast():
                texts = self._sampler.texts(_stacked(batch), [(0, 0)] * len(batch), greedy, limit)
            captions += map(self._tokenizer.decode, texts)
        return captions

    def rank(
        self, text: str, images: ImageInput | Iterable[ImageInput], *, batch_size: int = BATCH_SIZE
    ) -> list[float | None]:
        """The log-probability of `text` as the caption of each image. Higher fits better.

        An image that cannot be read keeps its place, with None.
        """
        self._require("image_to_text")
        given = list(_several(images))
        latents = {}
        for place, image in enumerate(given):
            with contextlib.suppress(ModelError):
                latents[place] = self._encode(image)
        texts = self._tokenizer.encode([text]) * len(latents)
        scores = dict(
            zip(latents, self._scores([*latents.values()], texts, batch_size), strict=True)
        )
        return [scores.get(place) for place in range(len(given))]

    def upscale(
        self,
        images: ImageInput | Iterable[ImageInput],
        prompt: str = "",
        n: int = 1,
        *,
        mode: Literal["double", "low-level"] = "double",
        seed: int = 0,
        batch_size: int = BATCH_SIZE,
        **sampling: float | None,
    ) -> list[Image.Image]:
        """Draw each image again `n` times, with more detail.

        "double" goes from the model's size to twice that, and "low-level" from half the model's
        size to its size. An image of any other size is first brought to the smaller one.
        """
        self._require("super_resolution")
        if mode not in ("double", "low-level"):
            raise ModelError(f"The mode is double or low-level, not {mode!r}.")
        count = check_count("n", n)
        config = self._settings(sampling)
        scale = 2 if mode == "double" else 1
        (text,) = self._tokenizer.encode([prompt])
        examples = [
            Example("super_resolution", text, condition=conditions.from_small(pixels))
            for pixels in (self._reader.pixels(image, scale == 1) for image in _several(images))
        ]
        check_total(len(examples) * count, scale * self.height, scale * self.width)
        draw = self._in_windows if mode == "double" else self._sampler.images
        latents = self._draw(draw, examples, count, seed, config, batch_size)
        reading = self.reading(prompt)
        return [
            self._decode(each, {"index": k % count, **reading}) for k, each in enumerate(latents)
        ]

    def reading(self, prompt: str) -> dict[str, str | None]:
        """Say which training caption the model draws for a prompt, if not the prompt itself.

        A model with a text encoder and few captions draws the nearest of them in a prompt's place,
        which is then the "drawn_caption". For a prompt that lies among them it draws a blend, and
        names the "nearest_caption". The caption is None if the model has no record of it. The
        result is empty if the prompt is read as it is.
        """
        if not isinstance(self._tokenizer, EncodingTokenizer):
            return {}
        reading = self._tokenizer.reading(prompt)
        return reading.as_json() if reading else {}

    def name_anchors(self, captions: Mapping[str, Sequence[str]]) -> None:
        """Give it the captions behind its anchors, for a description that lacks them."""
        if isinstance(self._tokenizer, EncodingTokenizer):
            self._tokenizer.anchor_captions = captions

    def overflow(self, prompt: str) -> str:
        """The end of a prompt that lies beyond the model's limit and is ignored. Often none."""
        read = self._tokenizer.read
        ids, is_cut = read(prompt)
        if not is_cut:
            return ""
        ends = range(len(prompt) + 1)
        end = bisect.bisect_left(ends, True, key=lambda end: read(prompt[:end])[0] == ids)
        return prompt[end:].strip()

    def _require(self, task: str) -> None:
        if task not in self.tasks:
            raise ModelError(
                f"This model was not trained to {TASKS[task].verb}. Train it with --set "
                f"dalle.tasks.{task}=1, and add --set dalle.init=MODEL to keep what it knows."
            )
        if task in self.caveats.keys() - self._warned:
            self._warned.add(task)
            _log.warning(self.caveats[task])

    def _settings(self, changes: dict[str, Any]) -> SamplingConfig:
        config = replace(self._sampling, **{k: v for k, v in changes.items() if v is not None})
        family = self.spec.family
        for name in (each.name for each in fields(config)):
            is_changed = getattr(config, name) != getattr(self._sampling, name)
            if is_changed and name not in family.sampling_settings:
                raise ModelError(f"A {family.noun} has no use for {name}. Leave it out.")
        return config

    def _original(
        self, image: ImageInput | None, mask: ImageInput | None, strength: float | None
    ) -> _Original | None:
        if image is None:
            if mask is not None or strength is not None:
                raise ModelError("A mask or a strength needs an image to start from.")
            return None
        if strength is None:
            strength = STRENGTH if mask is None else 1.0
        if not 0 < strength <= 1:
            raise ModelError(f"strength must be above 0 and at most 1, not {strength}.")
        if not self.denoises and (mask is None or strength < 1):
            raise ModelError(
                "Only a flow model can start from a noisy image. This one draws token by token: "
                "give it a mask of the part to draw anew, and no strength."
            )
        pixels = self._reader.pixels(image)
        drawn = np.ones(pixels.shape[:2], bool) if mask is None else self._reader.mask(mask, image)
        return _Original(pixels, self._encode(pixels), drawn, strength)

    def _redraw(
        self,
        original: _Original,
        examples: Sequence[Example],
        keys: Sequence[NoiseKey],
        config: SamplingConfig,
    ) -> Tensor:
        """A cell is drawn if any of its pixels is."""
        rows, columns = self.spec.grid
        cells = original.drawn.reshape(rows, self.height // rows, columns, -1).any((1, 3))
        kept = torch.from_numpy(~cells).expand(len(examples), -1, -1)
        latents = original.latents.expand(len(examples), *original.latents.shape)
        return self._sampler.images(examples, keys, config, Start(latents, kept, original.strength))

    def _in_windows(self, *arguments: Any) -> Tensor:
        return draw_in_windows(self._sampler, *arguments)

    def _draw(
        self,
        draw: Callable[..., Tensor],
        examples: Sequence[Example],
        count: int,
        seed: int,
        config: SamplingConfig,
        batch_size: int,
    ) -> list[Tensor]:
        """Draw latents `count` times for each example."""
        latents: list[Tensor] = []
        for batch in _batches(itertools.product(examples, range(count)), batch_size):
            with self._autocast():
                latents += draw([each for each, _ in batch], [(seed, k) for _, k in batch], config)
        return latents

    def _scores(
        self, latents: Sequence[Tensor], texts: Sequence[Text], batch_size: int
    ) -> list[float]:
        scores = []
        for batch in _batches(range(len(latents)), batch_size):
            with self._autocast():
                cells = _stacked([latents[k] for k in batch])
                scores += self._sampler.scores(cells, [texts[k] for k in batch])
        return scores

    # The VAE takes one image at a time: convolutions round differently for each batch size.

    @torch.no_grad()
    def _encode(self, image: ImageInput) -> Tensor:
        pixels = torch.tensor(self._reader.pixels(image))
        return self._vae.encode(pixels[None].to(self._device)).cpu()[0]

    @torch.no_grad()
    def _decode(
        self, latents: Tensor, note: dict[str, Any], original: _Original | None = None
    ) -> Image.Image:
        pixels = self._vae.decode(latents[None].to(self._device)).cpu().numpy()[0]
        if original is not None:  # What is kept is spared the VAE's losses.
            pixels = np.where(original.drawn[..., None], pixels, original.pixels)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        for name, value in note.items():
            image.info[name] = value
        return image


def _batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    if size < 1:
        raise ModelError(f"batch_size must be at least 1, not {size}.")
    items = iter(items)
    while batch := list(itertools.islice(items, size)):
        yield batch


def _several(images: Any) -> Iterable[ImageInput]:
    """One image is taken for a list of one. A path is iterable, but not as images."""
    is_one = images.ndim < 4 if isinstance(images, np.ndarray) else isinstance(images, ImageInput)
    return [images] if is_one else images


def _stacked(latents: Sequence[Tensor]) -> np.ndarray:
    return torch.stack(list(latents)).numpy()
