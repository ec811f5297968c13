"""Reading a dataset as the stages do, and the same images in every format."""

import csv
import io
import json
import zipfile
from types import SimpleNamespace

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from infra import storage
from tasks.data.check.inspection import inspect
from tasks.data.config import DataConfig
from tasks.data.formats import mds, tfrecord, webdataset
from tasks.data.formats.common import Example
from tests.data.formats.support import pixels, png

CAPTIONS = ["a café, by night", 'the "big" one', "猫と犬", "semi;colon", "plain", "قطة"]
EXPECTED = {pixels(n).tobytes(): [caption] for n, caption in enumerate(CAPTIONS)}
ROWS = [{"image_path": f"img/{n}.png", "caption": text} for n, text in enumerate(CAPTIONS)]


def read(source, **settings):
    """Every reading checks that nothing was lost."""
    source = tuple(map(str, source)) if isinstance(source, list) else str(source)
    config = DataConfig(source, **{"image_size": 8} | settings)
    with inspect(config, "png", allow_pipe=True) as found:
        counts, rejects = found.summary.counts, list(found.rejects())
        examples = list(found.examples())
    assert counts["read"] == counts["kept"] + counts["rejected"]
    assert counts["rejected"] == len(rejects)
    samples = {
        np.asarray(Image.open(io.BytesIO(e.image))).tobytes(): [*e.captions] for e in examples
    }
    return SimpleNamespace(
        samples=samples,
        captions=sorted(caption for each in examples for caption in each.captions),
        rejects=[(each.where, each.reason) for each in rejects],
        counts=counts,
        notes=" ".join(found.summary.details["notes"]),
        captions_from=found.summary.details["captions_from"],
        passed_over=" ".join(found.summary.details["passed_over"]),
        split_files=found.summary.details["split_files"],
        problem=found.problem,
    )


def write(folder, files):
    for name, content in files.items():
        data = content.encode() if isinstance(content, str) else content
        storage.write_bytes(storage.join(str(folder), name), data)
    return folder


def images(prefix="img/"):
    return {f"{prefix}{n}.png": png(n) for n in range(len(CAPTIONS))}


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, delimiter=",", **options):
    file = io.StringIO()
    writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter, **options)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def zipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=4)
    return file.getvalue()


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def coco():
    return json.dumps(
        {
            "info": {"year": 2017},
            "images": [{"id": 70 + n, "file_name": f"{n}.png"} for n in range(len(CAPTIONS))],
            "annotations": [
                {"id": n, "image_id": 70 + n, "caption": text} for n, text in enumerate(CAPTIONS)
            ],
        }
    )


def examples():
    return [Example(f"{n:03}", png(n), (text,)) for n, text in enumerate(CAPTIONS)]


def _files(files):
    return lambda folder: write(folder, files)


_HUGGING_FACE = [{"file_name": row["image_path"], "text": row["caption"]} for row in ROWS]
_EMBEDDED = [{"image": {"bytes": png(n), "path": None}, "text": t} for n, t in enumerate(CAPTIONS)]
_COCO = {"annotations/captions_val2017.json": coco()}
WRITERS = {
    "jsonl": _files(images() | {"captions.jsonl": jsonl(ROWS)}),
    "hugging-face": _files(images() | {"metadata.jsonl": jsonl(_HUGGING_FACE)}),
    "json": _files(images() | {"data.json": json.dumps(ROWS, indent=1)}),
    "csv": _files(images() | {"data.csv": table(ROWS)}),
    "tsv": _files(images() | {"data.tsv": table(ROWS, "\t")}),
    "coco": _files(images("val2017/") | _COCO),
    "coco-zip": _files({"val2017.zip": zipped(images("val2017/"))} | _COCO),
    "sidecars": _files(images() | {f"img/{n}.txt": text for n, text in enumerate(CAPTIONS)}),
    "parquet": _files({"data/train-00000.parquet": parquet(_EMBEDDED)}),
    "webdataset": lambda folder: webdataset.write(examples(), str(folder), shard_size=2),
    "tfrecord": lambda folder: tfrecord.write(examples(), str(folder), shard_size=2),
    "mds": lambda folder: mds.write(examples(), str(folder), shard_size=2),
    "mds-zstd": lambda folder: mds.write(examples(), str(folder), compression="zstd"),
}
