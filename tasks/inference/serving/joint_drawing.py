"""Drawing the images of several requests in one batch, each with its own prompt and seed."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from models.batching import map_by_shape
from models.bundle import Bundle
from models.examples import Example
from models.interfaces import Generator, Start
from models.request import GenerateRequest


class Drawing(NamedTuple):
    """A request whose prompt has been encoded, and whose images have been read."""

    prompt: str
    request: GenerateRequest
    example: Example


class JointBundle(Bundle):
    """Does what `generate` does in three steps, so that requests can share the second."""

    @property
    def generator(self) -> Generator:
        return self._sampler.model

    def batch_key(self, request: GenerateRequest) -> Hashable | None:
        """Return what the requests of one batch must agree in, or None if this one goes alone.

        It runs no model, so any thread may call it.
        """
        if request.task != "generate" or request.best_of:
            return None
        shape = self.spec.shape_for(request.width, request.height)
        given = tuple(request.images())
        return shape, self._sampling_for(request), given, request.strength

    def images_in_a_pass(self, request: GenerateRequest) -> int:
        """Return the size beyond which a batch of such requests is drawn no faster."""
        shape = self.spec.shape_for(request.width, request.height)
        return self.generator.images_in_a_pass(self.spec.autoencoder.grid_at(shape))

    def prepare(self, prompt: str, request: GenerateRequest) -> Drawing:
        """Do all that could fail for this request alone."""
        resolved = self.resolve(request)
        (example,) = self._examples([prompt], resolved, self.shape_for(resolved))
        return Drawing(prompt, resolved, example)

    def draw_together(self, drawings: Sequence[Drawing], batch_size: int) -> list[list[Tensor]]:
        """Return the latents of each drawing. Their requests have one `batch_key`."""
        rows = [(each, index) for each in drawings for index in range(each.request.n)]
        config = self._sampling_for(drawings[0].request)

        def draw_batch(places: list[int]) -> Tensor:
            batch = [rows[place] for place in places]
            examples = [each.example for each, _ in batch]
            keys = [(each.request.seed, index) for each, index in batch]
            start = self._start([each for each, _ in batch])
            with self._autocast():
                return self._sampler.images(examples, keys, config, start)

        # An image that is edited may decide the grid. A sampler leaves guidance out only if no row
        # has any text, so rows without text are kept apart, to be drawn as they would be alone.
        kinds = [
            (each.example.grid, bool(each.example.text or each.example.negative))
            for each, _ in rows
        ]
        latents = iter(map_by_shape(draw_batch, kinds, batch_size))
        return [[next(latents) for _ in range(each.request.n)] for each in drawings]

    def finish(self, drawing: Drawing, latents: Sequence[Tensor]) -> list[Image.Image]:
        """Decode a drawing's latents into the images that `generate` would have returned."""
        request = drawing.request
        edit = None if request.image is None else self._edit(request, self.shape_for(request))
        reading = self.reading(drawing.prompt)
        return [
            self._decode(each, {"index": index, **reading}, edit)
            for index, each in enumerate(latents)
        ]

    def _start(self, drawings: Sequence[Drawing]) -> Start | None:
        """Stack the images that a batch's rows start from, if they start from any."""
        if drawings[0].request.image is None:
            return None
        edits = [self._edit(each.request, self.shape_for(each.request)) for each in drawings]
        latents = torch.stack([each.latents for each in edits])
        kept = torch.stack([each.kept_cells for each in edits])
        return Start(latents, kept, edits[0].strength)
