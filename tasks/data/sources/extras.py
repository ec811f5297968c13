"""Files that lie among a source's images and are not to be trained on.

These are the content of recycle bins, and images that accompany another one, such as its mask. A
name alone seldom proves the second, since `face_mask.jpg` may be a photograph and `masks/` a class.
Such a file therefore counts only if the image that it accompanies is there too.
"""

import contextlib
import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from infra import images
from infra.storage import folders
from tasks.data.sources.base import IMAGE_SUFFIXES, SourceFile, is_general_folder, words_of
from tasks.data.sources.listing import Listing


class Kind(NamedTuple):
    """A kind of image that accompanies another, and the words by which it is known."""

    name: str
    endings: tuple[str, ...]
    """What follows the other image's name, as in `a_mask.png`."""
    folders: tuple[str, ...]
    """A word of its folder's name, as in `train_masks/a.png`."""


MASKS = Kind("masks", ("masklabel", "mask", "matte"), ("mask", "masks", "matte", "mattes"))
_KINDS = (
    MASKS,
    Kind(
        "segmentation maps",
        ("seg", "segmentation", "trimap"),
        ("seg", "segmentation", "segmentations", "trimaps", "annotations", "labels"),
    ),
    Kind(
        "control images",
        ("condlabel", "depth", "canny", "openpose"),
        ("conditioning", "control", "depth", "canny", "openpose"),
    ),
    Kind("thumbnails", ("thumb", "thumbnail"), ("thumbs", "thumbnails")),
)
_BIN_WORDS = ("recycle", "trash", "sharebin")
_WORDS = {*_BIN_WORDS, *(word for kind in _KINDS for word in kind.endings + kind.folders)}
_NEVER_A_SUBJECT = ("masklabel", "condlabel", "thumbnail", "thumbnails")
_LOSSLESS = (".png", ".bmp", ".gif", ".tif", ".tiff", ".pgm", ".pbm")
_SAMPLED_FILES = 20
_SAMPLED_PIXELS = 3


def leave_out_extras(listing: Listing) -> None:
    """Take the files that are not to be trained on out of a listing, and count them."""
    if not listing.mentions(_WORDS):  # Most sources have none, and one pass shows that.
        return
    listing.leave_out("deleted files in a recycle bin", listing.search(folders.RECYCLE_BIN))
    for kind in _KINDS:
        listing.leave_out(kind.name, (file for file, _ in companions(listing, kind)))


def companions(listing: Listing, kind: Kind) -> Iterator[tuple[SourceFile, SourceFile | None]]:
    """Yield a listing's images of one kind, each with the image it accompanies if that is there."""
    pattern = re.compile("|".join(kind.endings + kind.folders), re.IGNORECASE)
    by_folder = defaultdict(list)
    for file in listing.search(pattern, *IMAGE_SUFFIXES):
        stem, ending = _without_ending(file, kind)
        image = _image_beside(listing, file, stem) if ending else None
        if ending in _NEVER_A_SUBJECT or (image and not _is_a_photograph(listing, file)):
            yield file, image
        elif folder := _folder_of_kind(listing.inner_name(file), kind):
            by_folder[folder].append(file)
    for folder, files in by_folder.items():
        if _holds_companions(listing, folder, files, kind):
            yield from ((file, _image_apart(listing, file, kind)) for file in files)


def _without_ending(file: SourceFile, kind: Kind) -> tuple[str, str | None]:
    """Split a name such as `a_mask.png` into the other image's stem and the ending, if any."""
    match = re.fullmatch(rf"(.+?)[-_. ]({'|'.join(kind.endings)})", file.stem, re.IGNORECASE)
    return (match[1], match[2].lower()) if match else (file.stem, None)


def _folder_of_kind(name: str, kind: Kind) -> str | None:
    """Return a file's path up to the first folder that is named after a kind."""
    parts = name.split("/")[:-1]
    for depth, part in enumerate(parts, 1):
        if not set(kind.folders).isdisjoint(words_of(part)):
            return "/".join(parts[:depth])
    return None


def _image_beside(listing: Listing, file: SourceFile, stem: str) -> SourceFile | None:
    found = (each for each in listing.candidates(file, stem) if each.has_suffix(*IMAGE_SUFFIXES))
    return next(found, None)


def _image_apart(listing: Listing, file: SourceFile, kind: Kind) -> SourceFile | None:
    """Return the image of the same name in another folder: the one whose path is most alike."""
    stem, _ = _without_ending(file, kind)
    namesakes = listing.namesakes(f"{posixpath.dirname(file.name)}/{stem}")
    others = [each for each in namesakes if not _folder_of_kind(listing.inner_name(each), kind)]
    if not others:  # Those in folders of the same name were all of this kind.
        namesakes = listing.namesakes(stem)
        others = [each for each in namesakes if not _folder_of_kind(listing.inner_name(each), kind)]
    own_words = set(words_of(posixpath.dirname(file.name)))

    def likeness(image: SourceFile) -> tuple[int, bool]:
        shared = own_words.intersection(words_of(posixpath.dirname(image.name)))
        return len(shared), _lies_parallel(image, file)

    best = max(map(likeness, others), default=None)
    found = [each for each in others if likeness(each) == best]
    return found[0] if len(found) == 1 else None


def _lies_parallel(image: SourceFile, file: SourceFile) -> bool:
    """Return whether an image lies above a file, or in a folder like `images` that is no class."""
    own_folders = image.folders - file.folders
    return not own_folders or any(map(is_general_folder, own_folders))


def _holds_companions(listing: Listing, folder: str, files: list[SourceFile], kind: Kind) -> bool:
    """Judge a folder that is named after a kind by some of its files."""
    sample = files[:: max(1, len(files) // _SAMPLED_FILES)]
    pairs = [(file, image) for file in sample if (image := _image_apart(listing, file, kind))]
    if 2 * len(pairs) < len(sample):
        return False
    is_certain = posixpath.basename(folder).lower() in _NEVER_A_SUBJECT
    if is_certain or all(_lies_parallel(image, file) for file, image in pairs):
        return True
    # Class folders often number their images alike, so here the pixels decide.
    return all(_looks_like_a_mask(file) for file, _ in itertools.islice(pairs, _SAMPLED_PIXELS))


def _is_a_photograph(listing: Listing, file: SourceFile) -> bool:
    """Return whether a file such as `face_mask.jpg`, beside `face.jpg`, is an image of its own."""
    is_doubtful = not file.has_suffix(*_LOSSLESS) or listing.beside(file, f"{file.stem}.txt")
    is_mask = _without_ending(file, MASKS)[1] is not None
    return bool(is_doubtful) and is_mask and not _looks_like_a_mask(file)


def _looks_like_a_mask(file: SourceFile) -> bool:
    """Return whether an image is grey, and most of it has one of two shades."""
    with contextlib.suppress(images.ImageError, OSError):
        pixels = images.load_image(file.read(), images.ImagePolicy(64, background=(0, 0, 0)))
        is_grey = np.ptp(pixels, axis=2).max() < 16
        shades = np.bincount(pixels[..., 0].ravel() // 16)
        return bool(is_grey and np.sort(shades)[-2:].sum() > 0.7 * shades.sum())
    return False
