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
from models.io.published import HubRef
from tasks.artifacts.arrays import to_npy
from tasks.artifacts.pinning.pretrained import JOINT_CLASSES
from tasks.data.sources.base import Reject
from tasks.precompute.config import EmbedConfig
from tasks.precompute.inputs import MdsSample, open_inputs
from tasks.precompute.output import Outcome, Output, Part
from tasks.precompute.plan import Plan, pin_model

_VERSION = 1
_SHARD_SIZE = 2048
_IMAGES_PER_BATCH = {"cpu": 8, "mps": 32, "cuda": 256}
_SHARD_NAMES = r"(img|text)_emb_\d+\.npy|metadata_\d+\.parquet"


@dataclass(frozen=True)
class EmbedPlan(Plan):
    KIND = "embeddings"
    config: EmbedConfig

    @classmethod
    def of(cls, config: EmbedConfig) -> "EmbedPlan":
        model = pin_model(config.model, config.subfolder, JOINT_CLASSES, config)
        model.pixel_scaling()  # If that is missing, it is reported before any work.
        return cls(config, {"model": model})

    @property
    def model(self) -> HubRef:
        return self.models["model"]

    @property
    def shard_size(self) -> int:
        return self.config.shard_size or _SHARD_SIZE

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
        settings = self.description | {"model": self.model.identity}
        return stage_key(self.KIND, _VERSION, {}, settings)


def write_embeddings(
    source: str, dest: str, plan: EmbedPlan, *, progress: Progress = no_progress
) -> Outcome:
    """Embed every image and caption of a source, keeping the shards that are up to date."""
    output = Output(dest, plan)
    with open_inputs(source, output.dest, plan.config) as inputs:
        make_worker = functools.partial(EmbedWorker, plan)
        outcome = output.fill(inputs, inputs.pairs(), make_worker, progress)
    output.sweep(_SHARD_NAMES)
    outcome.manifest.commit()
    return outcome


class EmbedWorker:
    """Holds the model, and turns a part's rows into two arrays and their metadata."""

    def __init__(self, plan: EmbedPlan) -> None:
        from models.text.encoders import JointEncoder

        self._policy = plan.policy
        self._encoder = JointEncoder(plan.model, plan.config.precision)

    def __call__(self, part: Part) -> Manifest:
        kept: list[tuple[MdsSample, str]] = []
        rejects: list[Reject] = []
        vectors = self._embed_images(self._distinct_images(part.rows, kept, rejects))
        if not kept:
            return part.finish({}, {}, rejects)
        captions = [row.caption for row, _ in kept]
        texts, num_cut = self._encoder.embed_texts(captions)
        images = np.stack([vectors[image_id] for _, image_id in kept])
        similarity = (images * texts).sum(axis=1)
        finite = np.isfinite(similarity)
        if not finite.all():
            where = kept[int(finite.argmin())][0].where
            raise UserError(f"The embedding of {where} is not finite. Check the model's weights.")
        metadata = {
            "id": [image_id for _, image_id in kept],
            "image_path": [row.values["origin"].decode() for row, _ in kept],
            "caption": captions,
            "similarity": similarity,
        }
        table = io.BytesIO()
        pq.write_table(pa.table(metadata), table, compression="zstd")
        # clip-retrieval pads to the number of files, which a stream does not know in advance.
        number = f"{part.number:06}"
        files = {
            f"img_emb/img_emb_{number}.npy": to_npy(images.astype(np.float16)),
            f"text_emb/text_emb_{number}.npy": to_npy(texts.astype(np.float16)),
            f"metadata/metadata_{number}.parquet": table.getvalue(),
        }
        model_type = self._encoder.model.config.model_type
        return part.finish(files, {f"cut_for_{model_type}": num_cut}, rejects)

    def _distinct_images(
        self, rows: Sequence[MdsSample], kept: list[tuple[MdsSample, str]], rejects: list[Reject]
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the id and the pixels of each image once, decoding them as they are needed.

        Every row is added to `kept`, with its image's id, or to `rejects`.
        """
        seen = set()
        for data, same in itertools.groupby(rows, lambda row: row.values["image"]):
            try:
                pixels = load_image(data, self._policy)
            except ImageError as error:
                rejects += (Reject(row.where, error.reason, error.detail) for row in same)
                continue
            image_id = hashlib.sha256(data).hexdigest()[:24]
            kept += ((row, image_id) for row in same)
            if image_id not in seen:
                seen.add(image_id)
                yield image_id, pixels

    def _embed_images(self, images: Iterator[tuple[str, np.ndarray]]) -> dict[str, np.ndarray]:
        batch_size = _IMAGES_PER_BATCH[self._encoder.model.device.type]
        vectors: dict[str, np.ndarray] = {}
        while batch := dict(itertools.islice(images, batch_size)):
            embedded = self._encoder.embed_images(list(batch.values()))
            vectors.update(zip(batch, embedded, strict=True))
        return vectors
