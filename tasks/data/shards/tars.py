"""Writing tars, and joining small ones, which nightly additions and the held-out split leave."""

import posixpath
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from infra import storage
from infra.storage import fetch
from infra.storage.manifest import File, Manifest, digest, store
from tasks.data.dedup.stored import find_thumbnails, store_thumbnails
from tasks.data.dedup.thumbnails import Original, Thumbnails, from_bytes
from tasks.data.ingest.unit_outputs import PART_KIND, Tar, describe_tars, lost_files, tars_of
from tasks.data.shards import TAR_BLOCK

END_BYTES = 2 * TAR_BLOCK
_MERGED = "merged"
_SMALL_SHARE = 1 / 4
_FEWEST_TO_MERGE = 4


class TarWriter:
    """Members have no time and no owner, so the same images always make the same bytes."""

    def __init__(self, name: str, path: Path, held_out: bool) -> None:
        self.name = name
        self.path = path
        self.held_out = held_out
        self.num_records = 0
        self.stream = path.open("wb")
        self.places: dict[str, tuple[str, int, int, int]] = {}
        self._thumbnails: dict[int, tuple[bytes, Original]] = {}

    def add(self, name: str, data: bytes) -> tuple[str, int, int, int]:
        """The tar's name, and the member's number, offset and size."""
        if name not in self.places:  # A repeated name would spoil a WebDataset.
            member = tarfile.TarInfo(name)
            member.size = len(data)
            self.stream.write(member.tobuf(tarfile.USTAR_FORMAT))
            self.places[name] = self.name, self.num_records, self.stream.tell(), len(data)
            self.stream.write(data + bytes(-len(data) % TAR_BLOCK))
            self.num_records += 1
        return self.places[name]

    def add_thumbnail(self, record: int, pixels: bytes, original: Original) -> None:
        """Give a member its thumbnail. Either every member has one, or none has."""
        self._thumbnails.setdefault(record, (pixels, original))

    def finish(self, folder: str) -> Tar:
        self.stream.write(bytes(END_BYTES))
        self.stream.close()
        file = store(folder, "pictures.tar", self.path)
        self.path.unlink()
        if self._thumbnails:
            pixels, originals = zip(*self._thumbnails.values(), strict=True)
            store_thumbnails(file, from_bytes(pixels, originals))
        return Tar(self.name, file, self.num_records, self.held_out)


def groups_to_merge(tars: Iterable[Tar], shard_size: int) -> Iterator[list[Tar]]:
    """Small tars of one split, oldest first, in groups that fit a shard."""
    small = [tar for tar in tars if tar.num_records < _SMALL_SHARE * shard_size]
    for held_out in (False, True):
        own = [tar for tar in small if tar.held_out == held_out]
        groups: list[list[Tar]] = [[]]
        for tar in own if len(own) >= _FEWEST_TO_MERGE else ():
            if sum(each.num_records for each in [*groups[-1], tar]) > shard_size:
                groups.append([])
            groups[-1].append(tar)
        yield from (group for group in groups if len(group) > 1)


@dataclass(frozen=True)
class Merger:
    """Puts the members of some tars, as they are and in order, into a new part under `folder`."""

    folder: str

    def __call__(self, tars: Sequence[Tar]) -> Tar:
        pieces = [[tar.file.sha256, tar.num_records] for tar in tars]
        key = digest([_MERGED, pieces, tars[0].held_out])
        uri = storage.join(self.folder, key)
        if (found := Manifest.find(uri)) and not lost_files(found.files.values()):
            return tars_of(found)[0]
        with tempfile.TemporaryDirectory() as temp:
            with (path := Path(temp, _MERGED)).open("wb") as stream:
                for content in fetch.concurrently(File.read, [tar.file for tar in tars]):
                    stream.write(content[:-END_BYTES])
                stream.write(bytes(END_BYTES))
            file = store(uri, f"{_MERGED}.tar", path)
        # Thumbnails that were made again from the merged tar would not know the original files.
        thumbnails = list(filter(None, (find_thumbnails(tar.file) for tar in tars)))
        if len(thumbnails) == len(tars):
            store_thumbnails(file, Thumbnails.join(thumbnails))
        merged = Tar(f"{key}-0", file, sum(tar.num_records for tar in tars), tars[0].held_out)
        files, described = describe_tars([merged])
        details = {"tars": described, _MERGED: pieces}
        Manifest(uri, PART_KIND, key, files=files, details=details).commit()
        return merged


def pieces_of(tar: File) -> list[tuple[str, int]]:
    """The hash and the number of records of each tar that this one was merged from, if any."""
    folder, name = posixpath.split(tar.url)
    part = Manifest.find(folder) if name.startswith(_MERGED) else None
    return [(sha256, count) for sha256, count in part.details[_MERGED]] if part else []
