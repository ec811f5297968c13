"""A bundle around a generator that a backend has placed, such as one that is being trained."""

from infra.devices.backends import Backend
from models.bundle import Bundle
from models.config import SamplingConfig
from models.interfaces import Generator, Runtime, TextEncoder
from models.io.loading import ModelFiles
from tasks.inference.preprocessing import Reader


def bundle_on(
    backend: Backend,
    model: Generator,
    files: ModelFiles,
    sampling: SamplingConfig,
    tokenizer: TextEncoder | None = None,
) -> Bundle:
    """Join a placed generator with the autoencoder, and by default the tokenizer, in `files`."""
    text_length = model.spec.longest_caption if backend.fixed_shapes else None
    return Bundle(
        files.load_autoencoder(backend.device),
        model.sampler(Runtime(text_length, backend.end_step, backend.fetch)),
        tokenizer or files.load_tokenizer(),
        Reader.of(model.spec),
        sampling,
        backend.autocast,
    )
