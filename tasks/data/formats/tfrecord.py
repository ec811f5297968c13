"""TFRecord files of `tf.train.Example`, as DALLE-mtf writes them, without TensorFlow."""

import functools
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from infra import storage
from tasks.data.formats import common, gpt2
from tasks.data.formats.common import MAX_RECORD_BYTES, Example, read_fully, skip
from tasks.data.formats.compression import DamagedStreamError, decompressed
from tasks.data.sources.base import BAD_CHECKSUM, MALFORMED, TOO_LARGE, TRUNCATED, Reject

_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4
_HEADER_BYTES = _LENGTH_BYTES + _CHECKSUM_BYTES


@dataclass(frozen=True, slots=True)
class Features:
    """One record. Each feature is a list of bytes, of integers or of floats."""

    where: str
    features: dict[str, list[Any]]


def write(examples: Iterable[Example], dest: str, *, shard_size: int = 1000) -> list[str]:
    """Write `data_00000.tfrecords` and so on, with `image` and the GPT-2 ids of `caption`.

    An image with several captions also gets `captions`, which has them all as text.
    """
    urls = []
    for number, shard in enumerate(common.in_shards(examples, shard_size)):
        urls.append(url := storage.join(dest, f"data_{number:05}.tfrecords"))
        with common.publishing(url) as file:
            for example in shard:
                message = _example_class()()
                features = message.features.feature
                features["image"].bytes_list.value.append(example.image)
                features["caption"].int64_list.value.extend(gpt2.encode(example.captions[0]))
                if len(example.captions) > 1:
                    features["captions"].bytes_list.value.extend(map(str.encode, example.captions))
                file.write(frame(message.SerializeToString(deterministic=True)))
    return urls


def frame(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return length + _checksum(length) + payload + _checksum(payload)


def read(
    stream: IO[bytes], name: str, *, max_bytes: int = MAX_RECORD_BYTES
) -> Iterator[Features | Reject]:
    """The records of the plain or gzipped file called `name`, numbered from 1."""
    try:
        yield from _rows(decompressed(stream, _is_header), name, max_bytes)
    except DamagedStreamError as error:
        yield Reject(name, TRUNCATED, f"its compression is cut short or damaged ({error})")


def _rows(stream: IO[bytes], name: str, max_bytes: int) -> Iterator[Features | Reject]:
    number = 0
    while header := read_fully(stream, _HEADER_BYTES):
        where = f"{name}:{(number := number + 1)}"
        cut = Reject(where, TRUNCATED, "the file ends inside this record")
        if len(header) < _HEADER_BYTES:
            yield cut
            return
        if not _is_header(header):
            yield Reject(where, BAD_CHECKSUM, "its length is damaged, so the rest is unreadable")
            return
        (size,) = struct.unpack_from("<Q", header)
        if size > max_bytes:
            large = Reject(where, TOO_LARGE, f"{size:,} bytes is over {max_bytes:,}")
            yield large if skip(stream, size + _CHECKSUM_BYTES) else cut
            continue
        payload = read_fully(stream, size)
        checksum = read_fully(stream, _CHECKSUM_BYTES)
        if len(checksum) < _CHECKSUM_BYTES:
            yield cut
        elif checksum != _checksum(payload):
            yield Reject(where, BAD_CHECKSUM, "its content is damaged")
        else:
            yield _parse(where, payload)
    if not number:
        yield Reject(name, TRUNCATED, "the file is empty")


def _parse(where: str, payload: bytes) -> Features | Reject:
    try:
        message = _example_class().FromString(payload)
    except DecodeError:
        return Reject(where, MALFORMED, "it is not a tf.train.Example")
    features = {}
    for key, feature in sorted(message.features.feature.items()):
        kind = feature.WhichOneof("kind")
        features[key] = list(getattr(feature, kind).value) if kind else []
    return Features(where, features)


def _is_header(data: bytes) -> bool:
    return _checksum(data[:_LENGTH_BYTES]) == data[_LENGTH_BYTES:_HEADER_BYTES]


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


@functools.cache
def _example_class() -> Any:
    """`tf.train.Example`, in a pool of its own so that it cannot clash with TensorFlow's."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    kinds = {"bytes": field.TYPE_BYTES, "float": field.TYPE_FLOAT, "int64": field.TYPE_INT64}
    for number, (kind, scalar) in enumerate(kinds.items(), start=1):
        values = file.message_type.add(name=f"{kind.title()}List")
        values.field.add(name="value", number=1, type=scalar, label=field.LABEL_REPEATED)
        feature.field.add(name=f"{kind}_list", number=number, type_name=values.name, oneof_index=0)
    features = file.message_type.add(name="Features")
    entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    entry.field.add(name="key", number=1, type=field.TYPE_STRING)
    entry.field.add(name="value", number=2, type_name="Feature")
    features.field.add(name="feature", number=1, type_name=entry.name, label=field.LABEL_REPEATED)
    example = file.message_type.add(name="Example")
    example.field.add(name="features", number=1, type_name="Features")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
