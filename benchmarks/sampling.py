"""Drawing the codes of eight images, without guidance, which doubles both sides' work."""

from typing import Any

import torch

from benchmarks import shapes
from benchmarks.shapes import TEXT_SIZE, Shape
from benchmarks.turns import rates, report, timed
from infra.devices.backends import Backend
from models.config import SamplingConfig
from models.examples import Example, Text
from tasks.training.state import initialise, place

_COUNT = 8


def measure() -> dict[str, Any]:
    return _compare(shapes.DENSE, shapes.prepare("cpu"))


def billion() -> dict[str, Any]:
    return _compare(shapes.BILLION, shapes.prepare("cuda"))


def _compare(shape: Shape, backend: Backend) -> dict[str, Any]:
    model = shape.ours()
    llama = shape.llama(backend.device).eval().to(backend.dtype)
    place(model, backend)
    initialise(model, 0, backend)
    sampler = model.eval().requires_grad_(False).sampler_for_inference()
    texts = torch.randint(TEXT_SIZE, (_COUNT, shape.caption))
    examples = [Example("text_to_image", Text(ids)) for ids in texts.tolist()]

    def ours() -> None:
        with backend.autocast():
            sampler.images(examples, [(0, n) for n in range(_COUNT)], SamplingConfig(guidance=1))

    def theirs() -> None:
        """Let Llama draw any token, since keeping it to image codes would slow it down."""
        ids = texts.to(backend.device)
        options = {"max_new_tokens": shape.grid**2, "top_k": 0}
        with torch.inference_mode():
            llama.generate(ids, do_sample=True, pad_token_id=0, **options).cpu()

    turns = {"ours": lambda: _COUNT / timed(ours), "llama": lambda: _COUNT / timed(theirs)}
    return report(rates(turns, 3), "llama", "images a second")
