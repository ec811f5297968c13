"""Writing what curation decided: new indexes into the same tars, and the account of the rest."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from infra.storage.cache import local_path
from infra.storage.manifest import Manifest, store
from tasks.data.ingest.rows import RANKS
from tasks.data.scratch import rank, read_rows, write_rows
from tasks.data.shards import DROPPED, NAMED_INDEX_SCHEMA, SPLITS, ShardList, ShardSet
from tasks.stages.curate.table import Table

INDEX_SCHEMA = NAMED_INDEX_SCHEMA.append(pa.field("model_labelled", pa.list_(pa.bool_())))
_DROPPED_SCHEMA = pa.schema(
    dict.fromkeys(["image", "where", "reason", "detail"], pa.string()) | {"rows": pa.int64()}
)
_KEPT = """
CREATE TABLE kept AS SELECT held_out, tar, id, origin, record, offset, size, source, content,
    substr(id, 1, 24) AS image_id, iif(held_out, 1, repeats(source, id)) AS repeats,
    (SELECT json_group_array(json_array(text, by_model)) FROM (SELECT text, by_model FROM captions
        WHERE captions.number = samples.number AND NOT removed ORDER BY text)) AS labelled,
    own_captions
FROM samples WHERE reason IS NULL
"""


def dropped(curated: Manifest) -> Iterator[dict[str, Any]]:
    """Yield each dropped image, with its place in the source and the reason."""
    for row in read_rows(local_path(curated.files[DROPPED], verify=True)):
        yield dict(zip(_DROPPED_SCHEMA.names, row, strict=True))


class KeptSamples:
    """The samples that no reason has dropped, and the figures that describe them."""

    def __init__(self, table: Table, repeats: Mapping[str, float]) -> None:
        """`repeats` says how often an epoch has each image of a source."""

        def times(source: str, key: str) -> int:
            """A weight of 1.5 gives half of the images, chosen by their ids, a second row."""
            return int(repeats.get(source, 1) + rank(key) / RANKS)

        self._table = table
        table.db.create_function("repeats", 2, times, deterministic=True)
        table.db.execute(_KEPT)

    def store(self, uri: str, temp: Path) -> ShardList:
        """Store the list of dropped images, and an index for each tar and split."""
        db = self._table.db
        rows = db.execute(
            "SELECT origin, place, reason, detail, num_rows FROM samples WHERE reason NOT NULL"
        )
        path = write_rows(temp / "dropped.parquet", _DROPPED_SCHEMA, rows)
        listed = ShardList(uri, {DROPPED: store(uri, path.name, path)})
        rows = db.execute(
            "SELECT held_out, tar, repeats, id, labelled, origin, record, offset, size, source "
            "FROM kept ORDER BY held_out, tar, record, id"
        )
        for (held_out, number), group in itertools.groupby(rows, lambda row: row[:2]):
            index = []
            for _, _, repeats, key, labelled, *rest in group:
                texts, by_model = zip(*json.loads(labelled), strict=True)
                row = (key, list(texts), *rest, [bool(each) for each in by_model])
                index += [row] * repeats
            tar = self._table.tars[number]
            path = write_rows(temp / "index.parquet", INDEX_SCHEMA, index)
            listed.add(SPLITS[held_out], tar.file, path, len(index), tar.num_records, tar.bucket)
        return listed

    def digests(self, shards: ShardSet) -> dict[str, str]:
        """Hash the pixels and the captions that are kept, for the keys of later stages.

        What curation has not changed keeps the shards' own digest, so finished stages stay cached.
        """
        one = self._table.one
        pixels = hashlib.sha256(shards.manifest.settings.get("codec", "").encode())
        captions = hashlib.sha256()
        # A manifest has its keys sorted once it is stored, and a new one must give the same digest.
        policy = dict(sorted(shards.manifest.settings["policy"].items()))
        same_pixels = not (
            one("SELECT 1 FROM kept WHERE repeats > 1")
            or one("SELECT id, held_out FROM stored EXCEPT SELECT id, held_out FROM kept")
        )
        same_captions = same_pixels
        for *image, labelled, own in self._table.db.execute(
            "SELECT image_id, content, held_out, repeats, labelled, own_captions FROM kept "
            "ORDER BY 1, 2, 3, 4, 5"
        ):
            texts = [text for text, _ in json.loads(labelled)]
            pixels.update(json.dumps([policy, image]).encode())
            captions.update(json.dumps([image, labelled]).encode())
            same_captions = same_captions and texts == json.loads(own)
        return {
            "pixels": shards.pixels_digest if same_pixels else pixels.hexdigest()[:24],
            "captions": shards.captions_digest if same_captions else captions.hexdigest()[:24],
        }

    def counts(self, shards: ShardSet) -> dict[str, float]:
        """Count what is left. `read`, `kept`, `rejected` and `dropped` are rows of the source."""
        counts = {name: shards.manifest.metrics[name] for name in ("read", "kept", "rejected")}
        queries = {
            "dropped": "SELECT sum(num_rows) FROM samples WHERE reason NOT NULL",
            "num_train": "SELECT count(*) FROM kept WHERE NOT held_out",
            "num_eval": "SELECT count(*) FROM kept WHERE held_out",
            "pictures": "SELECT count(DISTINCT image_id) FROM kept",
            "repeats": "SELECT sum(repeats - 1) FROM kept",
            "model_labelled": "SELECT count(*) FROM captions JOIN samples USING (number) "
            "WHERE by_model AND NOT removed AND reason IS NULL",
        }
        counts |= {name: self._table.one(query) or 0 for name, query in queries.items()}
        return counts | {"kept": counts["kept"] - counts["dropped"]}

    def reasons(self) -> dict[str, int]:
        query = "SELECT reason, sum(num_rows) FROM samples WHERE reason NOT NULL GROUP BY 1"
        return dict(self._table.db.execute(f"{query} ORDER BY 2 DESC, 1"))

    def by_source(self, views: ShardSet) -> list[dict[str, Any]]:
        """Return each source's counts, and its share of an epoch."""
        db = self._table.db
        query = "SELECT source, sum(num_rows) FROM samples WHERE reason NOT NULL GROUP BY 1"
        num_dropped = Counter(dict(db.execute(query)))
        query = "SELECT source, sum(repeats) FROM kept WHERE NOT held_out GROUP BY 1"
        num_trained = Counter(dict(db.execute(query)))
        sources = []
        for source in views.manifest.details["by_source"]:
            name = source["name"]
            figures = {
                "dropped": num_dropped[name],
                "kept": source["kept"] - num_dropped[name],
                "share": num_trained[name] / (num_trained.total() or 1),
            }
            sources.append(source | figures)
        return sources
