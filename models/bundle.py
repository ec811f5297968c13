"""A trained model in use: it draws, edits, upscales, captions and ranks images.

A bundle joins an autoencoder, a generator's sampler and a text tokenizer. It knows them only by
their interfaces, and asks the model's family what the generator can do.
"""

import bisect
import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from . import conditions
from .batching import map_by_shape
from .config import SamplingConfig
from .errors import ModelError
from .examples import Example, NoiseKey, Shape, Text
from .generators import progress
from .interfaces import Autoencoder, Sampler, Start, TextEncoder
from .io.devices import choose_device, free_bytes
from .io.loading import ModelFiles, create_autoencoder, create_generator
from .io.quantizing import check_fits_unquantized, quantize_to_fit, room_to_draw
from .layers.lowering import has_bfloat16
from .request import BATCH_SIZE, GenerateRequest, UpscaleMode, check_total
from .tasks import TASKS
from .text.frozen import EncodingTokenizer
from .windows import draw_in_windows

_log = logging.getLogger(__name__)

_DEFAULT_STRENGTH = 0.6
"""How much noise hides an image that is drawn anew without a mask."""
_DECODING_SHARE = 0.05
"""Roughly how much of a drawing's time goes on turning latents into pixels."""
ImageInput = Image.Image | np.ndarray | bytes | str | Path
"""An image, its uint8 pixels, the content of its file, or the file's path."""


class ImageReader(Protocol):
    """Brings any image to a model's size, as its training data were, or raises `ModelError`."""

    def at(self, shape: Shape) -> "ImageReader": ...

    def pixels(self, image: ImageInput, halved: bool = False) -> np.ndarray: ...

    def edges(self, image: ImageInput) -> np.ndarray: ...

    def mask(self, mask: ImageInput, image: ImageInput) -> np.ndarray: ...


class Fitted(NamedTuple):
    """An image, a mask or a map of edges as a model takes it, so that it is not read again."""

    pixels: np.ndarray
    """uint8 [height, width, channels] for an image, and otherwise bool [height, width]."""
    latents: np.ndarray | None = None
    """Those of an image that drawing starts from."""


class _Edit(NamedTuple):
    """An image that drawing starts from, and how much of it may change."""

    pixels: np.ndarray
    latents: Tensor
    mask: np.ndarray
    """bool [height, width]: the pixels that are drawn anew."""
    strength: float

    @property
    def kept_cells(self) -> Tensor:
        """bool [rows, columns]. A cell is drawn anew if any of its pixels is."""
        rows, columns = self.latents.shape[:2]
        by_cell = self.mask.reshape(rows, len(self.mask) // rows, columns, -1)
        return torch.from_numpy(~by_cell.any((1, 3)))


class Bundle:
    """A trained model, ready to use. `tasks.load_bundle` opens one.

    A result depends on its own inputs, the seed and its index, and not on the rest of the batch.
    The drawing methods take those fields of `SamplingConfig` that the model's family has a use for.
    Those left out are the ones that the model was registered with.
    """

    watch = staticmethod(progress.watch)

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
        self._vae_device = next(vae.parameters(), torch.empty(0)).device
        self._sampler = sampler
        self._tokenizer = tokenizer
        self._autocast = autocast
        self._warned: set[str] = set()
        self.reader = reader
        self.sampling = sampling
        """The settings that it draws with, unless a call gives others."""
        self.spec = sampler.spec
        self.tasks = self.spec.tasks
        """What it was trained for, by the names in `dalle.tasks`."""
        self.caveats: dict[str, str] = {}
        """A warning for each task at which evaluation found it no better than a baseline."""
        self.sizes = [(width, height) for height, width in self.spec.shapes]
        """The widths and the heights that it can draw, the commonest in training first."""
        self.width, self.height = self.sizes[0]
        self._channels = self.spec.autoencoder.image_shape[2]
        self.size = self.height
        """The side of its images in pixels, or their height if they are not square."""

    @classmethod
    def open(
        cls, files: ModelFiles, reader: ImageReader, sampling: SamplingConfig, device: str = "auto"
    ) -> "Bundle":
        """Load the whole model onto one device."""
        chosen = choose_device(device)
        in_16_bits = has_bfloat16(chosen)
        generator = create_generator(files.spec).requires_grad_(False)
        generator.cast_frozen_weights(torch.bfloat16 if in_16_bits else torch.float32)
        free = free_bytes(chosen)
        if free is not None and chosen.type == "mps":
            check_fits_unquantized(generator, free)
        elif free is not None:
            spared = room_to_draw(create_autoencoder(files.autoencoder_spec))
            if format := quantize_to_fit(generator, free, spared):
                _log.warning("Holding the model's weights in %s, to fit the GPU.", format)
        files.weights().load_into(generator, chosen)
        return cls(
            files.load_autoencoder(chosen),
            generator.sampler_for_inference(),
            files.load_tokenizer(chosen),
            reader,
            sampling,
            lambda: torch.autocast(chosen.type, torch.bfloat16, enabled=in_16_bits),
        )

    def generate(
        self,
        prompts: str | Sequence[str],
        n: int = 1,
        *,
        seed: int = 0,
        width: int | None = None,
        height: int | None = None,
        best_of: int | None = None,
        edges: ImageInput | None = None,
        negative_prompt: str | None = None,
        image: ImageInput | None = None,
        mask: ImageInput | None = None,
        strength: float | None = None,
        first_index: int = 0,
        batch_size: int = BATCH_SIZE,
        **sampling: Any,
    ) -> list[Image.Image]:
        """Draw `n` images for each prompt, those of the first prompt first.

        `width` and `height` choose one of `sizes`. Without them, it draws the size that is nearest
        in shape to `image` or `edges`, or else the first.

        With `best_of`, that many are drawn, and the `n` that `rank` likes most are kept, best
        first. `edges` is an image, or a map of thin lines, whose edges are to be followed. An
        image's `info` has its "index" among those drawn, and with `best_of` its "score". If the
        model did not read the prompt as it is, `info` also has what `reading` says. Indices
        count from `first_index`, so one image of many can be drawn again alone.

        Guidance steers away from `negative_prompt`. With `image` and `mask`, what is white in the
        mask is drawn anew, and the rest of the image is kept. A flow model can also start from
        `image` under some noise: `strength` goes from just above 0 for a copy to 1 for pure noise,
        and is 0.6 by default, or 1 with a mask.
        """
        request = GenerateRequest(
            n=n,
            seed=seed,
            width=width,
            height=height,
            best_of=best_of,
            edges=edges,
            negative_prompt=negative_prompt,
            image=image,
            mask=mask,
            strength=strength,
            batch_size=batch_size,
            **sampling,
        )
        if best_of:
            self._require("image_to_text")
        prompts = [prompts] if isinstance(prompts, str) else prompts
        shape = self.shape_for(request)
        check_total(len(prompts) * request.num_drawn, *shape)
        examples = self._examples(prompts, request, shape)
        edit = None if image is None else self._edit(request, shape)
        draw = functools.partial(self._redraw, edit) if edit else self._sampler.images
        latents = self._draw(draw, examples, request, first_index)
        if best_of:
            texts = [each.text for each in examples for _ in range(best_of)]
            with progress.part(0):  # One pass for each batch is little beside drawing it.
                scores = self._scores(latents, texts, request)

        images = []
        for number, prompt in enumerate(prompts):
            places = list(range(number * request.num_drawn, (number + 1) * request.num_drawn))
            reading = self.reading(prompt)
            if best_of:  # Only those that are kept are decoded.
                places.sort(key=lambda place: -scores[place])
            for place in places[:n]:
                info: dict[str, Any] = {"index": first_index + place % request.num_drawn, **reading}
                if best_of:
                    info["score"] = scores[place]
                with progress.part(_DECODING_SHARE / (n * len(prompts))):
                    images.append(self._decode(latents[place], info, edit))
        return images

    def resolve(self, request: GenerateRequest) -> GenerateRequest:
        """Return a request that draws the same, and leaves nothing to the model's defaults.

        Its images are `Fitted`, and hold only what the drawing depends on. Of an image, that is
        nothing outside the crop, and at full strength nothing under the mask.
        """
        sampling = self._sampling_for(request)
        values = {name: getattr(sampling, name) for name in self.sampling_settings}
        if request.task != "generate":
            return replace(request, **values)
        shape = self.shape_for(request)
        values["height"], values["width"] = shape
        if request.edges is not None:
            values["edges"] = Fitted(self._edges(request, shape))
        if request.image is not None:
            edit = self._edit(request, shape)
            latents = edit.latents.numpy().copy()
            if edit.strength == 1:
                latents[~edit.kept_cells.numpy()] = 0
            values["image"] = Fitted(edit.pixels * ~edit.mask[..., None], latents)
            values["mask"] = None if request.mask is None else Fitted(edit.mask)
            values["strength"] = edit.strength
        return replace(request, **values)

    @property
    def sampling_settings(self) -> list[str]:
        """The fields of `SamplingConfig` that change what this model draws."""
        names = self.spec.family.sampling_settings
        return [name for name in names if name != "adapter_strength" or self.spec.lora]

    def shape_for(self, request: GenerateRequest) -> Shape:
        """Return the height and the width that a request gets, or refuse those it asks for."""
        source = request.edges if request.image is None else request.image
        if source is None or request.width or request.height:
            return self.spec.shape_for(request.width, request.height)
        height, width, _ = self.reader.pixels(source).shape
        return height, width

    def caption(
        self, images: ImageInput | Iterable[ImageInput], *, batch_size: int = BATCH_SIZE
    ) -> list[str]:
        """Write a caption for each image, by taking the likeliest token each time."""
        request = GenerateRequest("caption", batch_size=batch_size)
        self._require("image_to_text")
        greedy = SamplingConfig(temperature=0)
        latents = [self._encode(self.reader.pixels(image)) for image in _several(images)]

        def write(places: list[int]) -> list[list[int]]:
            batch = np.stack([latents[place] for place in places])
            keys = [(0, 0)] * len(batch)  # Greedy decoding uses no noise.
            with progress.part(len(places) / len(latents)), self._autocast():
                return self._sampler.texts(batch, keys, greedy, self._tokenizer.max_tokens)

        texts = map_by_shape(write, [each.shape for each in latents], request.batch_size)
        return [self._tokenizer.decode(text) for text in texts]

    def rank(
        self, text: str, images: ImageInput | Iterable[ImageInput], *, batch_size: int = BATCH_SIZE
    ) -> list[float | None]:
        """Return the log-probability of `text` as the caption of each image. Higher fits better.

        An image that cannot be read keeps its place, with None.
        """
        request = GenerateRequest("rank", batch_size=batch_size)
        self._require("image_to_text")
        given = list(_several(images))
        readable = {}
        for place, image in enumerate(given):
            with contextlib.suppress(ModelError):
                readable[place] = self._encode(self.reader.pixels(image))
        texts = self._tokenizer.encode([text]) * len(readable)
        scores = iter(self._scores(list(readable.values()), texts, request))
        return [next(scores) if place in readable else None for place in range(len(given))]

    def upscale(
        self,
        images: ImageInput | Iterable[ImageInput],
        prompt: str = "",
        n: int = 1,
        *,
        mode: UpscaleMode = "double",
        seed: int = 0,
        first_index: int = 0,
        batch_size: int = BATCH_SIZE,
        **sampling: Any,
    ) -> list[Image.Image]:
        """Draw each image again `n` times, with more detail.

        "double" goes from the model's size to twice that, and "low-level" from half the model's
        size to its size. An image of any other size is first brought to the smaller one, in the
        nearest of the model's shapes.
        """
        request = GenerateRequest("upscale", n, seed, mode=mode, batch_size=batch_size, **sampling)
        self._require("super_resolution")
        doubles = mode == "double"
        (text,) = self._tokenizer.encode([prompt])
        scale = 2 if doubles else 1
        examples = []
        for image in _several(images):
            condition = conditions.from_small(self.reader.pixels(image, halved=not doubles))
            grid = self.spec.autoencoder.grid_at([side // scale for side in condition.shape])
            examples.append(Example("super_resolution", text, condition=condition, grid=grid))
        check_total(len(examples) * n, scale * self.height, scale * self.width)
        in_windows = functools.partial(draw_in_windows, self._sampler)
        draw = in_windows if doubles else self._sampler.images
        latents = self._draw(draw, examples, request, first_index)
        reading = self.reading(prompt)
        with progress.part(_DECODING_SHARE):
            return [
                self._decode(each, {"index": first_index + place % n, **reading})
                for place, each in enumerate(progress.track(latents))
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
        """Give it the training captions that `reading` names, which a bundle may not record."""
        if isinstance(self._tokenizer, EncodingTokenizer):
            self._tokenizer.anchor_captions = captions

    def overflow(self, prompt: str) -> str:
        """Return the end of a prompt that lies beyond the model's limit, and so is ignored."""
        read = self._tokenizer.read
        ids, is_cut = read(prompt)
        if not is_cut:
            return ""
        # Find the shortest beginning of the prompt that already gives all of those tokens.
        ends = range(len(prompt) + 1)
        end = bisect.bisect_left(ends, True, key=lambda end: read(prompt[:end])[0] == ids)
        return prompt[end:].strip()

    def _require(self, task: str) -> None:
        """Refuse a task that the model has not learned, and warn once of one that it does badly."""
        if task not in self.tasks:
            raise ModelError(
                f"This model was not trained to {TASKS[task].verb}. Train it with --set "
                f"dalle.tasks.{task}=1, and add --set dalle.init=MODEL to keep what it knows."
            )
        if task in self.caveats and task not in self._warned:
            self._warned.add(task)
            _log.warning(self.caveats[task])

    def _sampling_for(self, request: GenerateRequest) -> SamplingConfig:
        """Apply a request's sampling settings, and refuse any that the family would ignore."""
        family = self.spec.family
        changes = {}
        for name, default in asdict(self.sampling).items():
            value = getattr(request, name)
            if value not in (None, default):
                if name not in family.sampling_settings:
                    raise ModelError(f"A {family.noun} has no use for {name}. Leave it out.")
                changes[name] = value
        return replace(self.sampling, **changes)

    def _examples(
        self, prompts: Sequence[str], request: GenerateRequest, shape: Shape
    ) -> list[Example]:
        """Encode each prompt, with the request's edges and its negative prompt."""
        task = "text_to_image" if request.edges is None else "edges_to_image"
        self._require(task)
        condition = None
        if request.edges is not None:
            condition = conditions.from_edges(self._edges(request, shape), self._channels)
        grid = self.spec.autoencoder.grid_at(shape)
        negative = None
        if request.negative_prompt and not request.negative_prompt.isspace():
            if self._sampling_for(request).guidance <= 1:
                raise ModelError("A negative prompt has no effect unless guidance is above 1.")
            (unwanted,) = self._tokenizer.encode([request.negative_prompt])
            negative = Example(task, unwanted, condition=condition, grid=grid)
        return [
            Example(task, text, condition=condition, negative=negative, grid=grid)
            for text in self._tokenizer.encode(prompts)
        ]

    def _edges(self, request: GenerateRequest, shape: Shape) -> np.ndarray:
        if isinstance(request.edges, Fitted):
            return request.edges.pixels
        return self.reader.at(shape).edges(request.edges)

    def _edit(self, request: GenerateRequest, shape: Shape) -> _Edit:
        """Read the image that a request starts from, and its mask."""
        has_mask = request.mask is not None
        strength = request.strength or (1.0 if has_mask else _DEFAULT_STRENGTH)
        family = self.spec.family
        if not family.denoises and (not has_mask or strength < 1):
            raise ModelError(
                f"Only a flow model can start from a noisy image, and this is a {family.noun}. "
                "Give it a mask of the part to draw anew, and no strength."
            )
        everywhere = np.ones(shape, bool)
        if isinstance(request.image, Fitted):
            mask = request.mask.pixels if has_mask else everywhere
            return _Edit(request.image.pixels, torch.tensor(request.image.latents), mask, strength)
        reader = self.reader.at(shape)
        pixels = reader.pixels(request.image)
        mask = reader.mask(request.mask, request.image) if has_mask else everywhere
        return _Edit(pixels, self._encode(pixels), mask, strength)

    def _redraw(
        self,
        edit: _Edit,
        examples: Sequence[Example],
        keys: Sequence[NoiseKey],
        config: SamplingConfig,
    ) -> Tensor:
        """Draw a batch that starts from an image."""
        kept = edit.kept_cells.expand(len(examples), -1, -1)
        latents = edit.latents.expand(len(examples), *edit.latents.shape)
        return self._sampler.images(examples, keys, config, Start(latents, kept, edit.strength))

    def _draw(
        self,
        draw: Callable[..., Tensor],
        examples: Sequence[Example],
        request: GenerateRequest,
        first_index: int = 0,
    ) -> list[Tensor]:
        """Draw all the latents of each example in turn, with a function like `Sampler.images`."""
        config = self._sampling_for(request)
        indices = range(first_index, first_index + request.num_drawn)
        wanted = list(itertools.product(examples, indices))

        def draw_batch(places: list[int]) -> Tensor:
            batch = [wanted[place] for place in places]
            keys = [(request.seed, index) for _, index in batch]
            with progress.part(len(places) / len(wanted)), self._autocast():
                return draw([example for example, _ in batch], keys, config)

        grids = [example.grid for example, _ in wanted]
        with progress.part(1 - _DECODING_SHARE):
            return map_by_shape(draw_batch, grids, request.batch_size)

    def _scores(
        self, latents: Sequence[Tensor], texts: Sequence[Text], request: GenerateRequest
    ) -> list[float]:
        """Return the log-probability of each text as the caption of the image at its place."""

        def score(places: list[int]) -> list[float]:
            batch = np.stack([latents[place] for place in places])
            with progress.part(len(places) / len(latents)), self._autocast():
                return self._sampler.scores(batch, [texts[place] for place in places])

        return map_by_shape(score, [each.shape for each in latents], request.batch_size)

    # The VAE takes one image at a time, since convolutions round differently for each batch size.

    @torch.no_grad()
    def _encode(self, pixels: np.ndarray) -> Tensor:
        return self._vae.encode(torch.tensor(pixels[None], device=self._vae_device)).cpu()[0]

    @torch.no_grad()
    def _decode(
        self, latents: Tensor, info: dict[Any, Any], edit: _Edit | None = None
    ) -> Image.Image:
        pixels = self._vae.decode(latents[None].to(self._vae_device)).cpu().numpy()[0]
        if edit:  # The pixels that are kept are spared the VAE's losses.
            pixels = np.where(edit.mask[..., None], pixels, edit.pixels)
        image = Image.fromarray(pixels[..., 0] if self._channels == 1 else pixels)
        image.info.update(info)
        return image


def _several(images: Any) -> Iterable[ImageInput]:
    """Take one image for a list of one. A path or an array is iterable, but not as images."""
    is_one = images.ndim < 4 if isinstance(images, np.ndarray) else isinstance(images, ImageInput)
    return [images] if is_one else images
