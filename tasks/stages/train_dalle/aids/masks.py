"""The masks that weight the loss, fitted as their images were and reduced to the latents' grid."""

import io
import math
from dataclasses import replace

import numpy as np

from infra import images
from infra.errors import UserError
from infra.storage.manifest import Manifest, digest, store
from models.conditions import resize
from tasks.artifacts.bundles import autoencoder_of
from tasks.artifacts.outputs import find_intact
from tasks.artifacts.parts import OutputFolder
from tasks.data.config import DataConfig
from tasks.data.dedup.stored import StoredImages, read_thumbnails
from tasks.data.shards import SPLITS, Shard, ShardSet, read_index, record_numbers
from tasks.data.sources.base import SourceFile
from tasks.data.sources.masks import paired_masks
from tasks.reporting import say
from tasks.stages.train_dalle.aids import MASKS


def store_masks(config: DataConfig, shards: ShardSet, vae_uri: str, root: str) -> Manifest:
    """Return the masks of a dataset. They are read each time, and keyed by what they hold."""
    files = paired_masks(config, root)
    autoencoder = autoencoder_of(Manifest.load(vae_uri).files)
    masks = {}
    num_images = 0
    for shard in shards.shards(*SPLITS):
        index = read_index(shard.index)
        stored = StoredImages(shard.tar, shard.policy, record_numbers(index))
        originals = read_thumbnails(stored).originals.tolist()
        num_images += len(index)
        for row, (width, height, _) in zip(index.to_pylist(), originals, strict=True):
            if file := files.get(row["origin"]):
                fitted = _fitted(file, shard, width / height if width else None)
                masks[row["id"]] = resize(fitted, *autoencoder.grid_at(shard.shape))[..., 0]
    if not masks:
        raise UserError(
            "dalle.masked_loss is set, but no image has a mask. Put dog-masklabel.png or "
            "dog_mask.png beside dog.jpg, or dog.png in a folder called masks."
        )
    say(f"{len(masks):,} of {num_images:,} images have a mask. The others count whole.")

    key = digest({name: mask.tobytes().hex() for name, mask in masks.items()})
    wanted = OutputFolder(root, "masks").describe(key, {})
    if found := find_intact(wanted.uri)[0]:
        return found
    archive = io.BytesIO()
    np.savez_compressed(archive, allow_pickle=False, **masks)
    return replace(wanted, files={MASKS: store(wanted.uri, MASKS, archive.getvalue())}).commit()


def _fitted(file: SourceFile, shard: Shard, aspect: float | None) -> np.ndarray:
    """Crop or pad a mask as its image was. `aspect` is the image's width over its height."""
    policy = replace(shard.policy, channels=1, background=(0, 0, 0))
    try:
        mask = images.decode_image(images.open_image(file.read()), policy)
    except images.ImageError as error:
        raise UserError(f"The mask {file.name} cannot be read ({error}). Mend it.") from None
    if aspect and not math.isclose(mask.width / mask.height, aspect, rel_tol=0.05):
        raise UserError(f"The mask {file.name} has other proportions than its image. Mend it.")
    levels = np.asarray(mask)
    if not levels.any():
        raise UserError(f"The mask {file.name} is all black. Make it white on the subject.")
    # A segmenter may write 1 for the subject, which looks black.
    stretched = (levels * (255 / levels.max())).round().astype(np.uint8)
    return images.fit_image(images.to_pillow(stretched[..., None]), policy)
