"""The list of source formats, and the choice among them."""

import collections
import importlib
import itertools
import posixpath

from infra.errors import UserError
from tasks.data.config import DataConfig
from tasks.data.sources.layouts import manifests, parquet
from tasks.data.sources.listing import Listing

# The first that matches is taken, so a format comes before those whose files it also has.
_NAMES = ("named", "mds", "coco", "sidecars", "tfrecord", "webdataset", "parquet")
_MODULES = {name: name for name in _NAMES} | {"manifest": "manifests", "folders": "class_folders"}
FORMATS = {
    name: importlib.import_module(f".layouts.{m}", __package__) for name, m in _MODULES.items()
}


def detect(listing: Listing, config: DataConfig) -> str:
    """The name of a listing's format."""
    if config.format is not None:
        if config.format not in FORMATS:
            raise UserError(f"data.format is {config.format!r}. Use one of {', '.join(FORMATS)}.")
        return config.format
    name = next((name for name, module in FORMATS.items() if module.matches(listing, config)), None)
    if name is None:
        raise UserError(
            f"{listing.label} holds no dataset: {_contents(listing)}. It needs images, a manifest "
            "or a workbook, or Parquet, Arrow, WebDataset, TFRecord or MDS shards."
        )
    # Old caption files, or the archive that a folder was unpacked from, are often still in it.
    is_sure = name in ("manifest", "folders") or (name == "coco" and not config.image_column)
    if not is_sure and manifests.describes_the_images(listing, config, name == "coco"):
        return "manifest"
    if config.image_column and name in ("coco", "sidecars", "folders"):
        if parquet.has_image_column(listing, config):
            return "parquet"
        if name != "coco":
            listing.note(f"No table here has a column {config.image_column} (data.image_column).")
    return name


def _contents(listing: Listing) -> str:
    suffixes = collections.Counter(
        posixpath.splitext(file.name)[1].lower() or "no suffix"
        for file in itertools.islice(listing.files(), 10_000)
    )
    found = ", ".join(f"{count} with {suffix}" for suffix, count in suffixes.most_common(5))
    hint = " (name a zip itself as the source)" if ".zip" in suffixes else ""
    return f"of its files, {found}{hint}" if found else "it is empty"
