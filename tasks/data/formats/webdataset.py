"""WebDataset: tars in which the files that share a name are one sample."""

import dataclasses
import io
import json
import re
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from infra import storage
from tasks.data.formats import grouping, tar
from tasks.data.formats.common import (
    MAX_RECORD_BYTES,
    DamageError,
    Example,
    in_shards,
    publishing,
    too_large,
)
from tasks.data.sources.base import MISSING, Reject

_MEMORY_BYTES = 32 * 2**20


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    """The files of one sample, by lower-case extension: "jpg", "txt", "seg.png"."""

    where: str
    key: str
    files: dict[str, bytes]
    paths: dict[str, str] = dataclasses.field(default_factory=dict, compare=False)
    """Each file's name in the tar."""


def write(examples: Iterable[Example], dest: str, *, shard_size: int = 10_000) -> list[str]:
    """Write `00000.tar` and so on. KEY.txt has the first caption, and KEY.json has them all."""
    urls = []
    for number, shard in enumerate(in_shards(examples, shard_size)):
        url = storage.join(dest, f"{number:05}.tar")
        urls.append(url)
        with publishing(url) as file, tarfile.open(fileobj=file, mode="w") as archive:
            for example in shard:
                # Other readers end a key at its first dot, and an unpacked one must stay put.
                key = re.sub(r"[^\w-]", lambda match: f"%{ord(match[0]):02X}", example.key)
                captions = json.dumps({"captions": example.captions}, ensure_ascii=False)
                files = {
                    example.extension: example.image,
                    "json": captions.encode(),
                    "txt": example.captions[0].encode(),
                }
                for extension, data in files.items():
                    member = tarfile.TarInfo(f"{key}.{extension}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    return urls


def read(
    stream: IO[bytes], name: str, *, max_bytes: int = MAX_RECORD_BYTES, eager: bool = False
) -> Iterator[Sample | Reject]:
    """Yield the samples of the shard called `name`, whatever the order of its members.

    A sample's last file may be the shard's last, so files wait on disk until the end. With `eager`,
    an image with its caption is yielded as soon as another key comes, and whatever else turns up
    for it later is dropped. Then only the files that are out of order wait.
    """
    with tempfile.SpooledTemporaryFile(_MEMORY_BYTES) as spool:
        waiting = _WaitingFiles(name, spool, max_bytes, eager)
        current = None
        damage = None
        try:
            for member in tar.members(stream, max_bytes):
                path = grouping.clean(member.name)
                family = grouping.family(path)
                if family is None:
                    continue
                if eager and current is not None and family != current:
                    yield from waiting.release(current, only_complete=True)
                waiting.add(family, path, member)
                current = family
        except DamageError as error:
            damage = Reject(name, *error.args)
        for family in list(waiting.families):
            yield from waiting.release(family, only_complete=False)
        if damage:
            yield damage


def image_field(files: Iterable[str]) -> str | None:
    """Return the field with a sample's image, "jpg" before "seg.png", or None if in doubt."""
    found = _ranked(list(files), grouping.IMAGE_EXTENSIONS)
    return found[0] if len(found) == 1 or (found and "." not in found[0]) else None


def text_field(files: Iterable[str]) -> str | None:
    """Return the field with a sample's caption, if it has one."""
    return next(iter(_ranked(list(files), grouping.TEXT_EXTENSIONS)), None)


def metadata(sample: Sample) -> dict[str, Any]:
    """Return the object in a sample's JSON file, or an empty one if none can be read."""
    try:
        value = json.loads(sample.files.get("json", b"{}"))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {"captions": value}


def _ranked(fields: list[str], extensions: tuple[str, ...]) -> list[str]:
    """Return the fields that are one of these extensions, or else those that end in one."""
    plain = [each for each in extensions if each in fields]
    return plain or sorted(each for each in fields if each.rpartition(".")[2] in extensions)


class _File(NamedTuple):
    name: str
    size: int
    content: bytes | int | None
    """The bytes, their offset in the spool, or None if there are none to be had."""


class _WaitingFiles:
    """The files whose sample may not be whole yet, by family, in memory or in the spool."""

    def __init__(self, shard: str, spool: IO[bytes], max_bytes: int, eager: bool) -> None:
        self.families: dict[str, list[_File]] = {}
        self._shard = shard
        self._spool = spool
        self._max_bytes = max_bytes
        # The usual sample is released at once, and then its bytes need never be copied.
        self._spare_bytes = _MEMORY_BYTES if eager else 0
        self._spooled: dict[str, _File] = {}
        self._released: set[str] = set()

    def add(self, family: str, name: str, member: tar.Member) -> None:
        """Keep a member. A hard link shares the content of the spooled file that it names."""
        file = _File(name, member.size, member.data)
        if member.link and (target := self._spooled.get(grouping.clean(member.link))):
            file = target._replace(name=name)
        elif member.data is not None and member.size < self._spare_bytes:
            self._spare_bytes -= member.size
        elif member.data is not None:
            file = file._replace(content=self._spool.seek(0, io.SEEK_END))
            self._spool.write(member.data)
            self._spooled[name] = file
        self.families.setdefault(family, []).append(file)

    def release(self, family: str, *, only_complete: bool) -> Iterator[Sample | Reject]:
        """Yield a family's samples and forget its files, unless it is to wait for more."""
        files = self.families[family]
        if only_complete and len(files) > 64:
            return  # A family this large is many samples: splitting it each time is quadratic.
        samples = grouping.split(family, [file.name for file in files])
        if only_complete and not all(grouping.is_complete(fields) for _, fields in samples):
            return
        del self.families[family]
        self._spare_bytes += sum(file.size for file in files if isinstance(file.content, bytes))
        for key, fields in samples:
            is_late = key in self._released and not grouping.has_image(fields)
            if not is_late and not grouping.is_notice(key, fields):
                yield self._sample(key, {field: files[at] for field, at in fields.items()})
        if only_complete:
            self._released.update(key for key, _ in samples)

    def _sample(self, key: str, files: dict[str, _File]) -> Sample | Reject:
        """Load a sample's files, from memory or from the spool."""
        where = f"{self._shard}:{key}"
        size = sum(file.size for file in files.values())
        if size > self._max_bytes:
            return too_large(where, size, self._max_bytes)
        contents = {}
        for field, file in files.items():
            if file.content is None:
                return Reject(where, MISSING, f"{file.name} is a link: pack the file itself")
            if isinstance(file.content, int):
                self._spool.seek(file.content)
                contents[field] = self._spool.read(file.size)
            else:
                contents[field] = file.content
        return Sample(where, key, contents, {name: file.name for name, file in files.items()})
