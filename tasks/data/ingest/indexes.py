"""Writing the Parquet index of each tar and split, from nothing or by editing an older one."""

import itertools
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from infra.storage.manifest import File, file_sha256
from tasks.data.ingest.ledger import Ledger
from tasks.data.ingest.unit_outputs import Tar
from tasks.data.scratch import write_rows, write_table
from tasks.data.shards import SPLITS, Shard, images_of, read_index

Place = tuple[int, str]
"""Whether it is held out, and the name of a tar."""


@dataclass(frozen=True)
class Index:
    split: str
    tar: Tar
    file: File | Path
    """A path until it is stored."""
    sha256: str
    num_samples: int


def write_indexes(
    ledger: Ledger,
    temp: Path,
    schema: pa.Schema,
    older: Mapping[Place, Shard],
    stale: Mapping[Place, Collection[str]],
) -> list[Index]:
    """An index for each tar and split that have samples in common, oldest tar first.

    The ledger's samples are added to those of `older`, of which the images in `stale` are removed.
    """
    found = {
        place: Index(SPLITS[place[0]], tar, each.index, each.index.sha256, each.num_samples)
        for place, each in older.items()
        if place not in stale and (tar := ledger.tars.get(place[1]))
    }

    def write(place: Place, rows: list[tuple[Any, ...]]) -> None:
        path = temp / "{}-{}.parquet".format(*place)
        count = len(rows)
        if place in older:
            old = read_index(older[place].index).cast(schema)
            gone = pc.is_in(images_of(old), pa.array(stale.get(place, []), pa.string()))
            new = pa.Table.from_pylist(
                [dict(zip(schema.names, r, strict=True)) for r in rows], schema
            )
            table = pa.concat_tables([old.filter(pc.invert(gone)), new])
            write_table(path, table.sort_by([("record", "ascending"), ("id", "ascending")]))
            count = len(table)
        else:
            write_rows(path, schema, rows)
        if count:
            tar = ledger.tars[place[1]]
            found[place] = Index(SPLITS[place[0]], tar, path, file_sha256(path), count)

    for place, rows in _rows_by_place(ledger, schema):
        write(place, rows)
    for place in [each for each in stale if each not in found]:
        write(place, [])
    age = {name: number for number, name in enumerate(ledger.tars)}
    return [found[place] for place in sorted(found, key=lambda each: (each[0], age[each[1]]))]


def _rows_by_place(ledger: Ledger, schema: pa.Schema) -> Iterator[tuple[Place, list[tuple]]]:
    columns = ", ".join(schema.names)
    query = f"SELECT held_out, tar, {columns} FROM samples ORDER BY 1, 2, record, id"
    for place, rows in itertools.groupby(ledger.db.execute(query), lambda row: row[:2]):
        # Sorted captions, so that the order of rows and of lists changes no byte.
        yield place, [(row[2], sorted(json.loads(row[3])), *row[4:]) for row in rows]
