"""TFRecord files of `tf.train.Example`, as DALLE-mtf writes them, without TensorFlow.

A record is its length in 8 bytes, a checksum of the length, its content, and a checksum of that.
"""

import functools
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from infra import storage
from tasks.data.formats import common, gpt2
from tasks.data.formats.common import MAX_RECORD_BYTES, Example, read_exactly, read_fully
from tasks.data.formats.compression import decompressed
from tasks.data.sources.base import BAD_CHECKSUM, MALFORMED, TRUNCATED, Reject

_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4
_HEADER_BYTES = _LENGTH_BYTES + _CHECKSUM_BYTES

# The messages of `tf.train.Example`, as a file descriptor in protobuf's text format.
_SCHEMA = """
name: "example.proto"
syntax: "proto3"
message_type {
  name: "BytesList"
  field { name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED }
}
message_type {
  name: "FloatList"
  field { name: "value" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED }
}
message_type {
  name: "Int64List"
  field { name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED }
}
message_type {
  name: "Feature"
  oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type_name: "BytesList" oneof_index: 0 }
  field { name: "float_list" number: 2 type_name: "FloatList" oneof_index: 0 }
  field { name: "int64_list" number: 3 type_name: "Int64List" oneof_index: 0 }
}
message_type {
  name: "Features"
  nested_type {
    name: "FeatureEntry"
    options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: "Feature" }
  }
  field { name: "feature" number: 1 type_name: "FeatureEntry" label: LABEL_REPEATED }
}
message_type {
  name: "Example"
  field { name: "features" number: 1 type_name: "Features" }
}
"""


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
        url = storage.join(dest, f"data_{number:05}.tfrecords")
        urls.append(url)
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
    """Return a record's bytes as a file holds them, with their length and checksums."""
    length = struct.pack("<Q", len(payload))
    return length + _checksum(length) + payload + _checksum(payload)


def read(
    stream: IO[bytes], name: str, *, max_bytes: int = MAX_RECORD_BYTES
) -> Iterator[Features | Reject]:
    """Yield the records of the plain or compressed file called `name`, numbered from 1."""
    stream = decompressed(stream, _is_header)
    number = 0
    try:
        while header := read_fully(stream, _HEADER_BYTES):
            number += 1
            where = f"{name}:{number}"
            if len(header) < _HEADER_BYTES:
                raise common.CutShortError
            if not _is_header(header):
                yield Reject(
                    where, BAD_CHECKSUM, "its length is damaged, so the rest is unreadable"
                )
                return
            (size,) = struct.unpack_from("<Q", header)
            if size > max_bytes:
                common.skip(stream, size + _CHECKSUM_BYTES)
                yield common.too_large(where, size, max_bytes)
                continue
            payload = read_exactly(stream, size)
            if read_exactly(stream, _CHECKSUM_BYTES) == _checksum(payload):
                yield _parse(where, payload)
            else:
                yield Reject(where, BAD_CHECKSUM, "its content is damaged")
        if not number:
            yield Reject(name, TRUNCATED, "the file is empty")
    except common.CutShortError:
        yield Reject(where, TRUNCATED, "the file ends inside this record")
    except common.DamageError as error:
        yield Reject(name, *error.args)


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
    """Return the CRC-32C of some bytes, rotated and offset as the format asks."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


@functools.cache
def _example_class() -> Any:
    """Build `tf.train.Example` in a pool of its own, so that it cannot clash with TensorFlow's."""
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
