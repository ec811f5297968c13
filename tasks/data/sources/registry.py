"""The list of source formats, and the choice among them."""

import collections
import importlib
import itertools
import posixpath

from infra.errors import UserError
from tasks.data.config import DataConfig
from tasks.data.sources.base import Format
from tasks.data.sources.listing import FileListing
from tasks.data.sources.manifests import describes_the_images

# The first that matches is taken, so a format comes before those whose files it also has.
_MODULES = {
    "named": "named",
    "mds": "mds",
    "coco": "coco",
    "sidecars": "sidecars",
    "tfrecord": "tfrecord",
    "webdataset": "webdataset",
    "parquet": "parquet",
    "manifest": "manifests",
    "folders": "class_folders",
}
FORMATS: dict[str, Format] = {
    name: importlib.import_module(f"{__package__}.{module}") for name, module in _MODULES.items()
}


def detect(listing: FileListing, config: DataConfig) -> str:
    """The name of a listing's format."""
    if config.format is not None:
        if config.format not in FORMATS:
            raise UserError(f"data.format is {config.format!r}. Use one of {', '.join(FORMATS)}.")
        return config.format
    name = next((name for name, module in FORMATS.items() if module.matches(listing)), None)
    if name is None:
        raise UserError(
            f"{listing.label} holds no dataset: {_contents(listing)}. It needs images, a JSONL, "
            "JSON, CSV or TSV manifest, or Parquet, WebDataset, TFRecord or MDS shards."
        )
    # The archive that a folder was unpacked from is often still in it.
    if name not in ("coco", "manifest", "folders") and describes_the_images(listing):
        return "manifest"
    return name


def _contents(listing: FileListing) -> str:
    suffixes = collections.Counter(
        posixpath.splitext(file.name)[1].lower() or "no suffix"
        for file in itertools.islice(listing.files(), 10_000)
    )
    found = ", ".join(f"{count} with {suffix}" for suffix, count in suffixes.most_common(5))
    hint = " (name a zip itself as the source)" if ".zip" in suffixes else ""
    return f"of its files, {found}{hint}" if found else "it is empty"
