"""A bundle around a generator that a backend has placed, such as one that is being trained."""

from infra.devices.backends import Backend
from models.bundle import Bundle
from models.config import SamplingConfig
from models.interfaces import Generator, TextEncoder
from models.io.loading import load_tokenizer, load_vae, read_description
from models.io.weights import Locate
from tasks.inference.preprocessing import Reader


def bundle_on(
    backend: Backend,
    model: Generator,
    locate: Locate,
    sampling: SamplingConfig,
    tokenizer: TextEncoder | None = None,
) -> Bundle:
    description = read_description("transformer", locate)
    text_length = description["longest_caption"] if backend.fixed_shapes else None
    sampler = model.sampler(text_length, backend.end_step, backend.fetch)
    tokenizer = tokenizer or load_tokenizer(locate)
    parts = (load_vae(locate, backend.device), sampler, tokenizer, Reader.of(locate))
    return Bundle(*parts, description["tasks"], sampling, backend.autocast)
