"""Writing tars, and merging the small ones that nightly additions and the held-out split leave.

Every tar belongs to a part, which is a folder under `shards/parts/` with a manifest of its own.
"""

import posixpath
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from infra import storage
from infra.images import Shape
from infra.storage import fetch, integrity
from infra.storage.manifest import File, Manifest, digest, store
from tasks.data.dedup.stored import find_thumbnails, store_thumbnails
from tasks.data.dedup.thumbnails import Original, Thumbnails, from_bytes
from tasks.data.shards import TAR_BLOCK, bucket_as_json, bucket_in

PART_KIND = "shard-part"
END_BYTES = 2 * TAR_BLOCK  # The zeros that end a tar.
_MERGED = "merged"
_SMALL_SHARE = 1 / 4  # A tar is small if it has less than this share of a shard's images.
_FEWEST_TO_MERGE = 4


@dataclass(frozen=True)
class Tar:
    """A stored tar of images."""

    name: str
    """What the tables of sharding call it. It is named before its hash is known."""
    file: File
    num_records: int
    held_out: bool
    """Which split its images were in when it was written. The indexes have the last word."""
    bucket: Shape | None = None
    """The shape of its images, in a dataset that has several."""

    def as_json(self) -> dict[str, Any]:
        """Return its entry in the `tars` detail of a manifest, which `tars_of` reads."""
        entry = {"name": self.name, "records": self.num_records, "held_out": self.held_out}
        return entry | bucket_as_json(self.bucket)


def tars_of(manifest: Manifest) -> dict[str, Tar]:
    """Give the tars of a part or of a source's history, by name and oldest first."""
    tars = {}
    for each in manifest.details["tars"]:
        name = each["name"]
        file = manifest.files[name]
        tars[name] = Tar(name, file, each["records"], each["held_out"], bucket_in(each))
    return tars


def files_of(tars: Iterable[Tar]) -> dict[str, File]:
    return {tar.name: tar.file for tar in tars}


class Member(NamedTuple):
    """Where an image lies in a tar."""

    tar: str
    record: int
    offset: int
    size: int


class TarWriter:
    """Writes a tar whose members have no time and no owner, so that its bytes are repeatable."""

    def __init__(self, path: Path, held_out: bool, bucket: Shape | None = None) -> None:
        self._path = path
        self._held_out = held_out
        self._bucket = bucket
        self.stream = path.open("wb")
        self.members: dict[str, Member] = {}
        self.thumbnails: dict[int, tuple[bytes, Original]] = {}
        """The thumbnail of each record, by its number. Either all have one, or none has."""

    def add(self, name: str, data: bytes) -> Member:
        """Append a file, unless the tar has one of that name, which would spoil a WebDataset."""
        if name not in self.members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            self.stream.write(header.tobuf(tarfile.USTAR_FORMAT))
            record = len(self.members)
            self.members[name] = Member(self._path.name, record, self.stream.tell(), len(data))
            padding = bytes(-len(data) % TAR_BLOCK)
            self.stream.write(data + padding)
        return self.members[name]

    def finish(self, folder: str) -> Tar:
        """End the tar, and move it into a part's folder with its thumbnails."""
        self.stream.write(bytes(END_BYTES))
        self.stream.close()
        file = store(folder, "pictures.tar", self._path)
        self._path.unlink()
        if self.thumbnails:
            pixels, originals = zip(*self.thumbnails.values(), strict=True)
            store_thumbnails(file, from_bytes(pixels, originals))
        return Tar(self._path.name, file, len(self.members), self._held_out, self._bucket)


def groups_to_merge(tars: Collection[Tar], shard_size: int) -> Iterator[list[Tar]]:
    """Group the small tars of each split and bucket, oldest first, to fit in a shard."""
    alike = defaultdict(list)
    for tar in sorted(tars, key=lambda tar: tar.held_out):
        if tar.num_records < _SMALL_SHARE * shard_size:
            alike[tar.held_out, tar.bucket].append(tar)
    for small in alike.values():
        if len(small) < _FEWEST_TO_MERGE:
            continue
        groups: list[list[Tar]] = [[]]
        for tar in small:
            if _count_records([*groups[-1], tar]) > shard_size:
                groups.append([])
            groups[-1].append(tar)
        yield from (group for group in groups if len(group) > 1)


def merge(folder: str, tars: Sequence[Tar]) -> Tar:
    """Copy the members of some tars, as they are and in order, into a new part under `folder`."""
    held_out = tars[0].held_out
    pieces = [[tar.file.sha256, tar.num_records] for tar in tars]
    key = digest([_MERGED, pieces, held_out])
    uri = storage.join(folder, key)
    name = f"{key}-0"
    part = Manifest.find(uri)
    if part and not integrity.damaged(part.files.values()):
        return tars_of(part)[name]

    with tempfile.NamedTemporaryFile() as stream:
        for content in fetch.concurrently(File.read, [tar.file for tar in tars]):
            stream.write(content[:-END_BYTES])
        stream.write(bytes(END_BYTES))
        stream.flush()
        file = store(uri, f"{_MERGED}.tar", Path(stream.name))
    # Thumbnails that were made again from the merged tar would not know the original files.
    thumbnails = list(filter(None, (find_thumbnails(tar.file) for tar in tars)))
    if len(thumbnails) == len(tars):
        store_thumbnails(file, Thumbnails.join(thumbnails))

    merged = Tar(name, file, _count_records(tars), held_out, tars[0].bucket)
    details = {"tars": [merged.as_json()], _MERGED: pieces}
    Manifest(uri, PART_KIND, key, files={name: file}, details=details).commit()
    return merged


def pieces_of(tar: File) -> list[tuple[str, int]]:
    """List the hash and the number of records of each tar that this one was merged from."""
    folder, name = posixpath.split(tar.url)
    part = Manifest.find(folder) if name.startswith(_MERGED) else None
    return [(sha256, count) for sha256, count in part.details[_MERGED]] if part else []


def _count_records(tars: Iterable[Tar]) -> int:
    return sum(tar.num_records for tar in tars)
