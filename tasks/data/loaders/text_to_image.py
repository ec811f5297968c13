"""Streaming text-to-image loaders over WebDataset shards."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from infra.errors import UserError
from infra.images import ImagePolicy
from infra.storage.manifest import digest
from tasks.data.loaders import streams
from tasks.data.loaders.common import Tokenize, find_rank, loader_options, require_at_least
from tasks.data.loaders.datasets import Batches, EvalDataset, Rejects, Report, TrainDataset
from tasks.data.loaders.images import Augmentation, Batch, Batcher
from tasks.data.loaders.shards import Shards, find_shards
from tasks.data.loaders.streams import Cursor


class _Reports(IterableDataset[Report]):
    def __init__(self, dataset: Batches) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[Report]:
        return self._dataset.reports()


def _unchanged(report: Any) -> Any:
    return report


class _Loader(DataLoader[Batch]):
    """Gives the dataset's batches, and keeps what its workers report along with them."""

    def __init__(self, dataset: Batches, options: dict[str, Any]) -> None:
        super().__init__(dataset, **options)
        self.rejects = Rejects()
        self._reports = DataLoader(_Reports(dataset), collate_fn=_unchanged, **options)


class TrainLoader(_Loader):
    """Each pass is the next `num_batches` of an endless stream, the same number on every rank."""

    dataset: TrainDataset

    def __init__(
        self,
        dataset: TrainDataset,
        options: dict[str, Any],
        settings: dict[str, Any],
        rank: int,
    ) -> None:
        super().__init__(dataset, options)
        self.num_batches = len(dataset)
        self.num_samples = len(dataset) * settings["batch_size"] * settings["world_size"]
        self._settings = settings
        self._rank = rank
        self._step = 0
        self._stop = 0
        self._resumed = False
        self._cursors = [Cursor()] * max(1, self.num_workers)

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
        """The place after the last batch handed out, as plain JSON values."""
        return {
            "format": 1,
            "settings": dict(self._settings),
            "step": self._step,
            "stop": self._stop,
            "rank": self._rank,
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
        own = state["rank"] == self._rank
        self._cursors = [Cursor(*cursor) if own else Cursor() for cursor in state["cursors"]]


class EvalLoader(_Loader):
    """Each pass gives this rank's samples once. Ranks can differ in their number of batches."""

    def __init__(self, dataset: EvalDataset, options: dict[str, Any], only_url: str | None) -> None:
        super().__init__(dataset, options)
        self._only_url = only_url

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        any_batch = False
        last_reject = None
        for batch, rejects, _ in self._reports:
            self.rejects.note(rejects)
            last_reject = rejects[-1] if rejects else last_reject
            if batch is not None:
                any_batch = True
                yield batch
        if not any_batch and self._only_url:
            raise streams.nothing_usable(self._only_url, last_reject)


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
    """Train and eval DataLoaders of `(image, control_image, input_ids, input_ids_2)`.

    Shards are paths or URLs, folders, globs, brace ranges, lists of those, or with `allow_pipe`,
    `pipe:` commands. `batch_size` is for each rank, and `num_samples` is the length of a training
    epoch over all ranks, rounded up to whole steps. Evaluation is never cropped at random,
    flipped or given empty prompts. docs/loaders.md has the rest.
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
        Augmentation(not center_crop, random_flip, proportion_empty_prompts),
    )
    shared = {"batch_size": batch_size, "world_size": world_size}

    train = evaluation = None
    if train_shards is not None:
        if num_samples is None:
            raise UserError("Training shards are resampled without end: give num_samples an epoch.")
        require_at_least(1, num_samples=num_samples)
        urls = find_shards(train_shards, allow_pipe)
        order = shared | {
            "seed": seed,
            "shuffle_buffer_size": shuffle_buffer_size,
            "num_workers": max(1, num_workers),
        }
        num_batches = -(-num_samples // (batch_size * world_size))
        dataset = TrainDataset(urls, batcher, num_batches=num_batches, rank=rank, **order)
        # By name alone, so that a dataset can move between a run and its resumption.
        names = digest([url.rpartition("/")[2] for url in urls])
        train = TrainLoader(dataset, options, order | {"shards": f"{len(urls)}-{names[:8]}"}, rank)
    if eval_shards is not None:
        urls = find_shards(eval_shards, allow_pipe)
        # One rank of many may rightly have nothing.
        only_url = urls[0] if world_size == 1 else None
        evaluation = EvalLoader(EvalDataset(urls, batcher, rank=rank, **shared), options, only_url)
    return TextToImageLoaders(train, evaluation)
