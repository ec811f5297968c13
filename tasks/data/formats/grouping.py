"""Deciding which files of a tar make a sample, by their names alone.

WebDataset's rule is that a key ends at the first dot of a base name. That keeps `7.seg.png` with
`7.jpg`, but it would also make one sample of `photo.1.jpg` and `photo.2.jpg`. So files that share a
key by that rule are only a family, and `split` finds the samples in it.
"""

import posixpath
from collections.abc import Collection, Iterable, Sequence

from infra.storage.folders import RECYCLE_BIN
from tasks.data.sources.base import IMAGE_SUFFIXES

IMAGE_EXTENSIONS = tuple(suffix.removeprefix(".") for suffix in IMAGE_SUFFIXES)
TEXT_EXTENSIONS = ("text", "txt", "caption")

# In `7.image.jpg` and `7.caption.txt`, the middle word says what the file is, not whose.
_ROLES = ("image", "img", "caption", "text")
_LITTER_FOLDERS = ("__macosx", "@eadir", ".appledouble", ".ipynb_checkpoints", ".git", ".trashes")
_LITTER_FILES = ("thumbs.db", "ehthumbs.db", "desktop.ini")
_NOTICES = ("readme", "license", "licence", "copying", "md5sums", "sha256sums")


def clean(name: str) -> str:
    """Return a member's name without `./` and backslashes."""
    return posixpath.normpath(name.replace("\\", "/"))


def family(name: str) -> str | None:
    """Return WebDataset's key for a clean name, or None for a file that belongs to no sample."""
    folder, slash, base = name.rpartition("/")
    key, dot, _ = base.partition(".")
    if not key or not dot or base.lower() in _LITTER_FILES or base.endswith(("~", "Identifier")):
        return None
    if RECYCLE_BIN.search(folder):
        return None
    for part in folder.lower().split("/") if folder else ():
        if part in _LITTER_FOLDERS or part.startswith("paxheader"):
            return None
    top = name.partition("/")[0]  # WebDataset keeps names like `__meta__` for itself.
    return None if top.startswith("__") and top.endswith("__") else folder + slash + key


def is_complete(fields: Collection[str]) -> bool:
    """Return whether a sample need wait for no more files.

    It needs an image and a caption. A further "seg.png" is its own, but a "2.jpg" may yet get a
    caption and become another sample.
    """
    are_words = all(field.rpartition(".")[0].isalpha() for field in fields if "." in field)
    return are_words and has_image(fields) and has_text(fields)


def is_notice(key: str, fields: Iterable[str]) -> bool:
    """Return whether this is a README or the like, and not the caption of an image so called."""
    return posixpath.basename(key).lower() in _NOTICES and not has_image(fields)


def has_image(fields: Iterable[str]) -> bool:
    return any(field.rpartition(".")[2] in IMAGE_EXTENSIONS for field in fields)


def has_text(fields: Iterable[str]) -> bool:
    return any(field.rpartition(".")[2] in TEXT_EXTENSIONS for field in fields)


def split(key: str, names: Sequence[str]) -> list[tuple[str, dict[str, int]]]:
    """Return the samples of one family: each one's key, and its fields as positions in `names`."""
    stems = [name.rpartition(".")[0] for name in names]
    extensions = [name.rpartition(".")[2].lower() for name in names]
    images_with_sidecars = set(stems).intersection(names)  # `a.jpg`, where there is an `a.jpg.txt`.
    samples_by_stem: dict[str, list[dict[str, int]]] = {}
    for position, (name, stem, field) in enumerate(zip(names, stems, extensions, strict=True)):
        if name in images_with_sidecars:
            stem = name
        elif stem[len(key) + 1 :].lower() in _ROLES:
            stem = key
        _add(samples_by_stem.setdefault(stem, []), field, position)

    # Files that are no sample by themselves are further fields of the family's one image.
    # With no image named after the key alone, they still are if words tell them apart, as in
    # `7.input.png` and `7.output.png`.
    owners = samples_by_stem.get(key, [{}])
    are_words = all(stem[len(key) + 1 :][:1].isalpha() for stem in samples_by_stem if stem != key)
    if len(owners) == 1 and (has_image(owners[0]) or are_words):
        for stem in [stem for stem in samples_by_stem if stem != key]:
            first, *repeats = samples_by_stem[stem]
            if not repeats and not (has_image(first) and (has_text(first) or "json" in first)):
                qualifier = stem[len(key) + 1 :].lower()
                owners[0] |= {f"{qualifier}.{field}": at for field, at in first.items()}
                samples_by_stem[key] = owners
                del samples_by_stem[stem]
    return [(stem, fields) for stem, samples in samples_by_stem.items() for fields in samples]


def _add(samples: list[dict[str, int]], field: str, position: int) -> None:
    """Add a file to the first sample without its field: the nth image gets the nth caption."""
    for fields in samples:
        if field not in fields:
            fields[field] = position
            return
    samples.append({field: position})
