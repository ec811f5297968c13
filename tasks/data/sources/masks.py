"""Pairing each image of a dataset with its mask, which says where the loss is to count."""

import contextlib
import itertools
from collections.abc import Iterator

from infra import storage
from infra.storage import fetch
from tasks.data.config import DataConfig
from tasks.data.scratch import printable, scratch_database
from tasks.data.sources import registry
from tasks.data.sources.base import IMAGE_SUFFIXES, Record, SourceFile
from tasks.data.sources.catalog import Catalog
from tasks.data.sources.extras import MASKS, companions
from tasks.data.sources.fields import canonical
from tasks.data.sources.listing import Listing, expand, list_source

_MASK_FIELDS = ("mask", "maskpath", "maskfile", "maskfilename", "maskimage")
# Where a mask may lie from its image, if the source lists only the images or only their table.
_PLACES = ("{}-masklabel.png", "{}_mask.png", "{}-mask.png", "{}.mask.png", "masks/{}")


def paired_masks(config: DataConfig, root: str | None = None) -> dict[str, SourceFile]:
    """Map the `origin` of each image that has a mask, as the shards' indexes hold it, to that mask.

    Images inside containers, such as tars, have none. If an image of `data.eval_source` has the
    origin of one of `data.source`, the second one's mask is given. `root` is the run's storage,
    which is no part of a source even if it lies inside one.
    """
    masks: dict[str, SourceFile] = {}
    skip = [str(storage.home()), *([storage.absolute(root)] if root else [])]
    with contextlib.closing(scratch_database()) as db:
        catalog = Catalog(db)
        numbers = itertools.count()
        for prefix, entries, own_config in _sources(config):
            # Listing a pipe does not run it.
            source = list_source(catalog, entries, numbers, allow_pipe=True, skip=skip)
            catalog.index()
            for listing in source.listings:
                masks |= {prefix + image.name: mask for image, mask in _pairs(listing, own_config)}
    return masks


def _sources(config: DataConfig) -> Iterator[tuple[str, list[str], DataConfig]]:
    """Yield what each source's origins begin with, its entries, and its settings."""
    if config.eval_source is not None:
        yield "", expand(config.eval_source), config
    for each in config.named_sources:
        yield f"{printable(each.name)}/", expand(each.path), config.for_source(each)
    if config.source is not None and not config.named_sources:
        entries = [config.source] if isinstance(config.source, str) else map(str, config.source)
        yield "", expand(list(entries)), config


def _pairs(listing: Listing, config: DataConfig) -> Iterator[tuple[SourceFile, SourceFile]]:
    """Yield each image of a listing that has a mask, with that mask."""
    if not listing.count():
        return
    listed = {image.url: mask for mask, image in companions(listing, MASKS) if image}
    is_whole_folder = listing.folder == listing.label
    layout = registry.FORMATS[registry.detect(listing, config)]
    for item in layout.scan(listing, config):
        if not isinstance(item, Record) or not isinstance(item.image, SourceFile):
            continue
        image = item.image
        if fetch.is_web(image.url):
            continue
        mask = _named_by_row(listing, item, image) or listed.get(image.url)
        if not mask and not is_whole_folder:
            mask = _first_image(listing, image, [each.format(image.stem) for each in _PLACES])
        if mask:
            yield image, mask


def _named_by_row(listing: Listing, record: Record, image: SourceFile) -> SourceFile | None:
    """Return the mask in a row's column. Its path may start from any folder above the image."""
    values = (value for name, value in record.fields.items() if canonical(name) in _MASK_FIELDS)
    path = next(values, None)
    if not path or not isinstance(path, str):
        return None
    levels = range(image.name.count("/") + 1)
    return _first_image(listing, image, ["../" * up + path.replace("\\", "/") for up in levels])


def _first_image(listing: Listing, image: SourceFile, paths: list[str]) -> SourceFile | None:
    found = (file for path in paths for file in listing.candidates(image, path))
    return next((file for file in found if file.has_suffix(*IMAGE_SUFFIXES)), None)
