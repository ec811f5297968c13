"""Streaming text-to-image loaders over WebDataset shards."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from infra.errors import UserError
from infra.images import ImagePolicy
from infra.storage.manifest import digest
from tasks.data.loaders import streams
from tasks.data.loaders.common import Tokenize, find_rank, loader_options, require_at_least
from tasks.data.loaders.datasets import EvalDataset, Rejects, Report, ReportingDataset, TrainDataset
from tasks.data.loaders.images import Batch, Batcher
from tasks.data.loaders.shards import Shards, find_shards
from tasks.data.loaders.streams import Cursor

# The settings that decide the order of training, which a resumed loader must share.
_ORDER_SETTINGS = ("batch_size", "world_size", "seed", "shuffle_buffer_size", "num_workers")


class _Reports(IterableDataset[Report]):
    """A dataset's reports, as a dataset that a DataLoader can spread over workers."""

    def __init__(self, dataset: ReportingDataset) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[Report]:
        return self._dataset.reports()


class _Loader(DataLoader[Batch]):
    """A DataLoader that also keeps what its workers report along with their batches.

    An inner loader over the reports does the work. This one stays a true DataLoader over the
    dataset of bare batches, since trainers look at its type and its attributes.
    """

    def __init__(self, dataset: ReportingDataset, options: dict[str, Any]) -> None:
        super().__init__(dataset, **options)
        self.rejects = Rejects()
        self._reports = DataLoader(_Reports(dataset), **options)


class TrainLoader(_Loader):
    """Each pass is the next `num_batches` of an endless stream, the same number on every rank."""

    dataset: TrainDataset

    def __init__(self, dataset: TrainDataset, options: dict[str, Any]) -> None:
        super().__init__(dataset, options)
        self.num_batches = dataset.num_batches
        self.num_samples = dataset.num_batches * dataset.batch_size * dataset.world_size
        self._settings = {name: getattr(dataset, name) for name in _ORDER_SETTINGS}
        # Shards count by name alone, so that they can move between a run and its resumption.
        names = [url.rpartition("/")[2] for url in dataset.urls]
        self._settings["shards"] = f"{len(names)}-{digest(names)[:8]}"
        self._step = 0  # The number of batches handed out, over all passes.
        self._stop = 0  # The step at which the present pass ends.
        self._resumed = False
        self._cursors = [Cursor()] * dataset.num_workers

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        if not (self._resumed and self._step < self._stop):
            self._stop = self._step + self.num_batches
        self._resumed = False
        self.dataset.seek(self._step, self._stop, self._cursors)
        for batch, rejects, cursor in self._reports:
            self.rejects.note(rejects)
            self._cursors[self._step % len(self._cursors)] = cursor
            self._step += 1
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch handed out, as plain JSON values."""
        return {
            "format": 1,
            "settings": dict(self._settings),
            "step": self._step,
            "stop": self._stop,
            "rank": self.dataset.rank,
            "cursors": [list(cursor) for cursor in self._cursors],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass finish the one that was interrupted.

        Another rank's state gives the same batches, but the shards are then read from the start.
        """
        if state.get("format") != 1:
            raise UserError("This is not the state of this loader. Pass what state_dict() gave.")
        for name, value in self._settings.items():
            if state["settings"][name] != value:
                raise UserError(
                    f"The state was saved with {name} {state['settings'][name]}, and this loader "
                    f"has {value}. Use the same, or start afresh with another seed."
                )
        self._step = state["step"]
        self._stop = state["stop"]
        self._resumed = True
        is_own_rank = state["rank"] == self.dataset.rank
        self._cursors = [
            Cursor(*cursor) if is_own_rank else Cursor() for cursor in state["cursors"]
        ]


class EvalLoader(_Loader):
    """Each pass gives this rank's samples once. Ranks can differ in their number of batches."""

    dataset: EvalDataset

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        any_batch = False
        last_reject = None
        for batch, rejects, _ in self._reports:
            self.rejects.note(rejects)
            last_reject = rejects[-1] if rejects else last_reject
            if batch is not None:
                any_batch = True
                yield batch
        if not any_batch and self.dataset.world_size == 1:  # One rank of many may have nothing.
            raise streams.nothing_usable(self.dataset.urls[0], last_reject)


class TextToImageLoaders(NamedTuple):
    train: TrainLoader | None
    eval: EvalLoader | None


def text_to_image_loaders(
    train_shards: Shards | None,
    eval_shards: Shards | None = None,
    *,
    tokenizer: Any,
    tokenizer_two: Any = None,
    max_length: int = 77,
    batch_size: int,
    num_samples: int | None = None,
    resolution: int = 256,
    center_crop: bool = True,
    random_flip: bool = False,
    background: tuple[int, int, int] = (255, 255, 255),
    canny: tuple[float, float] | None = (100, 200),
    proportion_empty_prompts: float = 0.0,
    shuffle_buffer_size: int = 1000,
    seed: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
    num_workers: int = 0,
    pin_memory: bool = False,
    persistent_workers: bool = False,
    allow_pipe: bool = False,
) -> TextToImageLoaders:
    """Make train and eval DataLoaders of `(image, control_image, input_ids, input_ids_2)`.

    Shards are paths or URLs, folders, globs, brace ranges, lists of those, or with `allow_pipe`,
    `pipe:` commands. `batch_size` is for each rank, and `num_samples` is the length of a training
    epoch over all ranks, rounded up to whole steps. Evaluation is never cropped at random,
    flipped or given empty prompts. docs/guides/other-trainers.md has the rest.
    """
    rank, world_size = find_rank(rank, world_size)
    require_at_least(1, batch_size=batch_size, resolution=resolution)
    require_at_least(0, shuffle_buffer_size=shuffle_buffer_size, seed=seed)
    if not 0 <= proportion_empty_prompts <= 1:
        raise UserError(f"proportion_empty_prompts is {proportion_empty_prompts}. Give 0 to 1.")
    if canny is not None and (not isinstance(canny, tuple | list) or len(canny) != 2):
        raise UserError(f"canny is {canny!r}. Give two thresholds, such as (100, 200), or None.")
    options = loader_options(num_workers, pin_memory, persistent_workers)
    batcher = Batcher(
        ImagePolicy(resolution, background=background),
        canny,
        Tokenize(tokenizer, max_length),
        None if tokenizer_two is None else Tokenize(tokenizer_two, max_length),
        random_crop=not center_crop,
        random_flip=random_flip,
        proportion_empty_prompts=proportion_empty_prompts,
    )

    train = None
    if train_shards is not None:
        if num_samples is None:
            raise UserError("Training shards are resampled without end: give num_samples an epoch.")
        require_at_least(1, num_samples=num_samples)
        dataset = TrainDataset(
            find_shards(train_shards, allow_pipe),
            batcher,
            batch_size=batch_size,
            num_batches=math.ceil(num_samples / (batch_size * world_size)),
            shuffle_buffer_size=shuffle_buffer_size,
            seed=seed,
            rank=rank,
            world_size=world_size,
            num_workers=max(1, num_workers),
        )
        train = TrainLoader(dataset, options)
    evaluation = None
    if eval_shards is not None:
        urls = find_shards(eval_shards, allow_pipe)
        evaluation = EvalLoader(EvalDataset(urls, batcher, batch_size, rank, world_size), options)
    return TextToImageLoaders(train, evaluation)
