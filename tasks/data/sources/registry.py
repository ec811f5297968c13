"""The table of the layouts that a source may have, and the choice among them.

To add a layout, write a module in `layouts` with the two functions of `Layout`, and give it a line
in `FORMATS`.
"""

import collections
import itertools
import posixpath
from collections.abc import Iterator
from typing import Protocol

from infra.errors import UserError
from tasks.data.config import DataConfig
from tasks.data.sources.base import Container, Record, Reject
from tasks.data.sources.extras import leave_out_extras
from tasks.data.sources.layouts import (
    class_folders,
    coco,
    descriptions,
    manifests,
    mds,
    named,
    parquet,
    sidecars,
    tfrecord,
    webdataset,
)
from tasks.data.sources.listing import Listing


class Layout(Protocol):
    """One way in which images and captions may be laid out. A module can be one."""

    def matches(self, listing: Listing, config: DataConfig) -> bool:
        """Return whether the listing's files look like this layout."""

    def scan(self, listing: Listing, config: DataConfig) -> Iterator[Record | Reject | Container]:
        """Yield a `Record` for each loose image, or a `Container` for each file of many images.

        This runs in the flow's own process on every run, so it must be quick and decode no image.
        A worker reads a container later, and only if it is new or has changed. Whatever is wrong
        with the data is yielded as a `Reject`. Whatever may be gone on the next try, such as a
        network error, is raised.
        """


def _scan_unpacked_tar(listing: Listing, config: DataConfig) -> Iterator[Record | Reject] | None:
    """Scan the files of a tar as a folder, or return None if no file there captions its images."""
    name = detect(listing, config)
    if name in ("manifest", "coco", "sidecars", "descriptions") and listing.num_images:
        return FORMATS[name].scan(listing, config)  # type: ignore[return-value]
    return None


# The keys are the values of `data.format`. The first layout that matches is taken, so each comes
# before those whose files it also has. Only a table of captions for loose images goes before its
# turn, which `_best_layout` sees to.
FORMATS: dict[str, Layout] = {
    "named": named,
    "mds": mds,
    "coco": coco,
    "sidecars": sidecars,
    "tfrecord": tfrecord,
    "webdataset": webdataset.Tars(_scan_unpacked_tar),
    "parquet": parquet,
    "manifest": manifests,
    "descriptions": descriptions,
    "folders": class_folders,
}


def detect(listing: Listing, config: DataConfig) -> str:
    """Return the name in `FORMATS` of the layout that reads a listing.

    The files that are not to be trained on are taken out of the listing first.
    """
    if config.format is not None and config.format not in FORMATS:
        raise UserError(f"data.format is {config.format!r}. Use one of {', '.join(FORMATS)}.")
    leave_out_extras(listing)
    if config.format is not None:
        return config.format

    # Tell the user of the sources of captions that lost.
    name = _best_layout(listing, config)
    if name == "sidecars":
        listing.pass_over("tables", manifests.beside_caption_files(listing, config))
    elif name == "manifest":
        listing.pass_over("caption files", sidecars.text_files(listing))
    elif name in ("descriptions", "folders"):
        tables = manifests.without_captions(listing, config)
        listing.leave_out(class_folders.WITHOUT_CAPTIONS, tables)
        listing.pass_over("text files without captions", sidecars.text_files(listing))
    return name


def _best_layout(listing: Listing, config: DataConfig) -> str:
    """Apply the rule in docs/reference/sources.md for which source of captions wins."""
    name = next((name for name, layout in FORMATS.items() if layout.matches(listing, config)), None)
    if name is None:
        raise UserError(
            f"{listing.label} holds no dataset: {_describe_files(listing)}. It needs images, a "
            "manifest or a workbook, or Parquet, Arrow, WebDataset, TFRecord or MDS shards."
        )
    if name == "manifest" or (name == "coco" and not config.image_column):
        return name
    # Old caption files, or the archive that a folder was unpacked from, are often still there.
    if manifests.has_captions_for_the_images(listing, config):
        return "manifest"
    # A user who names a column means a table.
    if config.image_column and name in ("coco", "sidecars", "descriptions", "folders"):
        if parquet.has_image_column(listing, config):
            return "parquet"
        if name != "coco":
            listing.note(f"No table here has a column {config.image_column} (data.image_column).")
    return name


def _describe_files(listing: Listing) -> str:
    """Say what kinds of file a listing has, for an error message."""
    suffixes = collections.Counter(
        posixpath.splitext(file.name)[1].lower() or "no suffix"
        for file in itertools.islice(listing.files(), 10_000)
    )
    found = ", ".join(f"{count} with {suffix}" for suffix, count in suffixes.most_common(5))
    hint = " (name a zip itself as the source)" if ".zip" in suffixes else ""
    return f"of its files, {found}{hint}" if found else "it is empty"
