"""CLIP or SigLIP embeddings of images and captions, in clip-retrieval's layout."""

import functools
import hashlib
import io
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from infra.errors import UserError
from infra.images import ImageError, ImagePolicy, load_image
from infra.progress import Progress, no_progress
from infra.storage.manifest import Manifest, stage_key
from models.io.published import tokenize
from tasks.artifacts.pretrained import JOINT_CLASSES, Pretrained, pin
from tasks.data.sources.base import Reject
from tasks.jobs.encoder_workers import plan_workers
from tasks.precompute.config import EmbedConfig
from tasks.precompute.inputs import MdsSample, open_inputs
from tasks.precompute.output import Outcome, Output, Part

KIND = "embeddings"
_VERSION = 1
_SHARD_SIZE = 2048
_IMAGES_PER_BATCH = {"cpu": 8, "cuda": 256}
_SHARD_NAMES = r"(img|text)_emb_\d+\.npy|metadata_\d+\.parquet"


@dataclass(frozen=True)
class EmbedPlan:
    """The settings, with the model pinned."""

    config: EmbedConfig
    model: Pretrained
    mean: list[float]
    deviation: list[float]

    @classmethod
    def of(cls, config: EmbedConfig) -> "EmbedPlan":
        model = pin(config.model, config.subfolder, JOINT_CLASSES, config.cache_dir, config.offline)
        return cls(config, model, *model.pixel_scaling())

    @property
    def policy(self) -> ImagePolicy:
        size = self.model.config.vision_config.image_size
        return ImagePolicy(size, 3, self.config.fit, self.config.background)

    @property
    def description(self) -> dict[str, Any]:
        return {
            "model": {"name": self.model.name, **self.model.identity},
            "policy": self.policy.as_json(),
            "precision": self.config.precision,
        }

    @property
    def recipe(self) -> str:
        return stage_key(KIND, _VERSION, {}, self.description | {"model": self.model.identity})


def write_embeddings(
    source: str,
    dest: str,
    plan: EmbedPlan,
    *,
    progress: Progress = no_progress,
) -> Outcome:
    output = Output(dest, KIND)
    workers, threads = plan_workers([plan.model.config], plan.config.precision, plan.config.workers)
    with open_inputs(source, output.dest, plan.config) as inputs:
        rejects = output.fill(
            inputs,
            inputs.pairs(),
            plan.recipe,
            functools.partial(EmbedWorker, plan, threads),
            shard_size=plan.config.shard_size or _SHARD_SIZE,
            max_workers=workers,
            max_reject_rate=plan.config.max_reject_rate,
            progress=progress,
        )
    output.sweep(_SHARD_NAMES)
    return output.commit(plan.recipe, plan.description, rejects)


class EmbedWorker:
    """Holds the model, and turns a part's rows into two arrays and their metadata."""

    def __init__(self, plan: EmbedPlan, threads: int | None = None) -> None:
        import torch

        if threads:
            torch.set_num_threads(threads)
        self._plan = plan
        self._tokenizer = plan.model.load_tokenizer()
        class_name = JOINT_CLASSES[plan.model.config.model_type]
        self._model = plan.model.load_model(class_name, plan.config.precision)

    def __call__(self, part: Part) -> Manifest:
        from models.text import encoders

        kept: list[tuple[MdsSample, str]] = []
        rejects: list[Reject] = []
        vectors = self._embed_images(self._distinct_images(part.rows, kept, rejects))
        if not kept:
            return part.finish({}, {}, rejects)
        captions = [row.caption for row, _ in kept]
        length = self._model.config.text_config.max_position_embeddings
        ids, num_cut = tokenize(self._tokenizer, captions, length)
        pad_id = self._tokenizer.pad_token_id
        texts = encoders.text_embeddings(self._model, ids, length, pad_id).numpy()
        images = np.stack([vectors[sample] for _, sample in kept])
        similarity = (images * texts).sum(axis=1)
        if not (finite := np.isfinite(similarity)).all():
            where = kept[int(finite.argmin())][0].where
            raise UserError(f"The embedding of {where} is not finite. Check the model's weights.")
        metadata = {
            "id": [sample for _, sample in kept],
            "image_path": [row.values["origin"].decode() for row, _ in kept],
            "caption": captions,
            "similarity": similarity,
        }
        pq.write_table(pa.table(metadata), table := io.BytesIO(), compression="zstd")
        # clip-retrieval pads to the number of files, which a stream does not know in advance.
        number = f"{part.number:06}"
        files = {
            f"img_emb/img_emb_{number}.npy": _npy(images),
            f"text_emb/text_emb_{number}.npy": _npy(texts),
            f"metadata/metadata_{number}.parquet": table.getvalue(),
        }
        return part.finish(files, {f"cut_for_{self._model.config.model_type}": num_cut}, rejects)

    def _distinct_images(
        self, rows: Sequence[MdsSample], kept: list[tuple[MdsSample, str]], rejects: list[Reject]
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Each image once, with its id. Every row goes to `kept`, with that id, or `rejects`."""
        seen = set()
        for data, same in itertools.groupby(rows, lambda row: row.values["image"]):
            try:
                pixels = load_image(data, self._plan.policy)
            except ImageError as error:
                rejects += (Reject(row.where, error.reason, error.detail) for row in same)
                continue
            sample = hashlib.sha256(data).hexdigest()[:24]
            kept += ((row, sample) for row in same)
            if sample not in seen:
                seen.add(sample)
                yield sample, pixels

    def _embed_images(self, images: Iterator[tuple[str, np.ndarray]]) -> dict[str, np.ndarray]:
        import torch

        from models.text import encoders

        plan = self._plan
        vectors: dict[str, np.ndarray] = {}
        while batch := dict(itertools.islice(images, _IMAGES_PER_BATCH[self._model.device.type])):
            pixels = torch.from_numpy(np.stack(list(batch.values())))
            embedded = encoders.image_embeddings(self._model, pixels, plan.mean, plan.deviation)
            vectors.update(zip(batch, embedded.numpy(), strict=True))
        return vectors


def _npy(vectors: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), vectors.astype(np.float16), allow_pickle=False)
    return file.getvalue()
