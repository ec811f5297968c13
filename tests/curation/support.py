"""Images that differ from one another, and curation as the pipeline does it."""

import dataclasses
import io
import json
from types import SimpleNamespace

import numpy as np
from PIL import Image

from infra.runtime.mapping import map_here
from tasks.data.config import DataConfig
from tasks.data.ingest.sharding import shard_dataset
from tasks.data.shards import SPLITS, ShardSet, read_images, read_index
from tasks.stages.curate.config import CurateConfig
from tasks.stages.curate.curation import Curation
from tasks.stages.curate.output import dropped
from tasks.stages.curate.results import CurationModel


def scene(seed, size=(96, 80)):
    coarse = np.random.default_rng(seed).integers(256, size=(5, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def scenes(count, start=0):
    return {f"{n}.png": scene(n) for n in range(start, start + count)}


def save(folder, images, captions=None):
    """An image's caption is its name, unless `captions` has others, or none as an empty list."""
    rows = []
    for name, image in images.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(folder / name)
        texts = (captions or {}).get(name, [f"picture {name}"])
        rows += [json.dumps({"image_path": name, "caption": text}) + "\n" for text in texts]
    if rows:
        with (folder / "captions.jsonl").open("a") as file:
            file.writelines(rows)
    return str(folder)


def echo(requests):
    """In place of a captioner: it says what it was asked, and how large the image was."""
    return [f"{text} {Image.open(io.BytesIO(jpeg)).width}".encode() for jpeg, text in requests]


def curate(source, root, data=None, answer=echo, **settings):
    """`captioner="echo"` takes `answer` for the model. Every call checks that nothing was lost."""
    data = DataConfig(source, **{"image_size": 8, "eval_fraction": 0.3} | (data or {}))
    config = CurateConfig(**settings)
    if config.captioner == "echo":
        model = CurationModel("captioning", "echo", lambda: answer, 4, {"name": "echo"})
        curation = Curation(config.reading(data), config, {"keep": [], "drop": []}, model, None)
    else:
        curation = Curation.of(data, config)
    shards = ShardSet(shard_dataset(curation.data, str(root), mapper=map_here)[0])
    output, ran = curation.run(str(root), shards)
    counts, gone, curated = output.metrics, list(dropped(output)), ShardSet.open(output.uri)
    assert counts["read"] == counts["kept"] + counts["rejected"] + counts["dropped"]
    assert counts["dropped"] == sum(each["rows"] for each in gone)
    rows = [
        row | {"split": split, "pixels": read_images(shard, [number])[0]}
        for split in SPLITS
        for shard in curated.shards(split)
        for number, row in enumerate(read_index(shard.index).to_pylist())
    ]
    assert len(rows) == counts["num_train"] + counts["num_eval"] + counts["repeats"]
    return SimpleNamespace(
        **dataclasses.asdict(output) | {"files": output.files, "ran": ran, "shards": shards},
        rows=rows,
        kept={row["origin"]: row for row in rows},
        reasons={each["image"]: each["reason"] for each in gone},
        dropped=gone,
    )
