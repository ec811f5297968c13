"""A generator that a backend has placed on a job's devices, and a bundle around it."""

from infra.devices.backends import Backend
from models.bundle import Bundle
from models.config import SamplingConfig
from models.interfaces import Generator, TextEncoder
from models.io.loading import ModelFiles, create_generator
from models.io.weights import named_tensors
from tasks.inference.preprocessing import Reader
from tasks.jobs.host.work import Work
from tasks.training.config import TrainConfig
from tasks.training.sampling import sampler_on
from tasks.training.sizing.cost import Cost
from tasks.training.state import fill_from, load


def bundle_on(
    backend: Backend,
    model: Generator,
    files: ModelFiles,
    sampling: SamplingConfig,
    tokenizer: TextEncoder | None = None,
) -> Bundle:
    """Join a placed generator with the autoencoder, and by default the tokenizer, in `files`."""
    return Bundle(
        files.load_autoencoder(backend.device),
        sampler_on(backend, model, model.spec.longest_caption),
        tokenizer or files.load_tokenizer(),
        Reader.of(model.spec),
        sampling,
        backend.autocast,
    )


def placed_generator(
    work: Work, files: ModelFiles, train: TrainConfig
) -> tuple[Generator, TrainConfig]:
    """Load a generator onto a job's devices. Return it, and `train` with a batch that fits."""
    model = create_generator(files.spec)
    train = work.fit(train, Cost(model, files.spec.longest_caption))
    load(model, files.weights(), work.backend)
    return model, train


def undo_tuning(model: Generator, files: ModelFiles, backend: Backend) -> bool:
    """Turn a placed generator into its untuned base, and return whether it has one."""
    if not (untuned := files.untuned_weights()):
        return False
    changed = {name: each for name, each in named_tensors(model).items() if name in untuned}
    fill_from(untuned, changed, backend)
    backend.end_step()
    return True
