import json
import shutil
import struct
import tracemalloc
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file

from infra.errors import UserError
from tasks.data import read_latents
from tasks.data.formats import webdataset
from tasks.data.formats.mds import Column
from tasks.precompute.config import LatentsConfig
from tasks.precompute.latents import LatentsPlan, write_latents
from tests.data.formats.support import examples, png, tar_bytes
from tests.precompute.support import (
    plain_loop,
    save_tiny_clip,
    snapshot,
    stored_rows,
    write_images,
    write_mds,
)

pytestmark = pytest.mark.usefixtures("without_ray")
CAPTIONS = [f"image {'a' * n}" for n in range(10)]


@pytest.fixture
def run(clip, tmp_path):
    """From `in` to `out`, with the tiny CLIP alone and two samples to a shard."""

    def run(source="in", dest="out", **settings):
        plan = LatentsPlan.of(LatentsConfig(**{"clip": clip, "shard_size": 2} | settings))
        return write_latents(str(tmp_path / source), str(tmp_path / dest), plan)

    return run


def captions(folder, column="DESCRIPTION"):
    return [row[column] for row in read_latents(folder)]


def test_original_columns_survive_and_the_new_ones_are_the_scripts(run, t5, clip, tmp_path):
    extra = {
        Column("n", "int", 8): lambda n: struct.pack("<q", n),
        Column("unsafe", "pkl"): lambda n: b"not even a pickle",
        Column("caption", "str"): lambda n: b"not this one",
    }
    texts = ["a bird", "", " two  birds "]
    original = write_mds(tmp_path / "in", texts, extra=extra)
    metrics = run(t5=t5).manifest.metrics
    assert (metrics["read"], metrics["kept"], metrics["empty_captions"]) == (3, 3, 1)
    stored = stored_rows(tmp_path / "out")
    assert [{name: row[name] for name in original[0]} for row in stored] == original
    description = json.loads((tmp_path / "out/latents.json").read_text())
    assert description["columns"] == {
        "T5_ATTENTION_MASK": {"dtype": "bool", "shape": [512]},
        "T5_LATENTS": {"dtype": "float16", "shape": [512, 512]},
        "CLIP_ATTENTION_MASK": {"dtype": "bool", "shape": [77]},
        "CLIP_LATENTS": {"dtype": "float16", "shape": [77, 32]},
        "CLIP_POOLED_TEXT": {"dtype": "float16", "shape": [32]},
    }
    both = zip(read_latents(tmp_path / "out"), plain_loop(texts, t5, clip), strict=True)
    for n, (row, wanted) in enumerate(both):
        assert (row["n"], row["jpg"], row["unsafe"]) == (n, png(n), b"not even a pickle")
        for name, tensor in wanted.items():
            torch.testing.assert_close(row[name].to(tensor.dtype), tensor, rtol=2**-11, atol=1e-5)


def test_float32_a_prefix_and_another_column(run, clip, tmp_path):
    write_mds(tmp_path / "in", ["not this"], extra={Column("alt", "str"): lambda n: b"this"})
    run(dtype="float32", prefix="alt_", caption_column="alt", compression=None)
    (row,), (wanted,) = stored_rows(tmp_path / "out"), plain_loop(["this"], clip=clip)
    assert sorted(row) == sorted(["DESCRIPTION", "alt", "jpg", *(f"alt_{name}" for name in wanted)])
    found = np.frombuffer(row["alt_CLIP_LATENTS"], np.float32).reshape(77, 32)
    np.testing.assert_allclose(found, wanted["CLIP_LATENTS"], atol=1e-5)
    with pytest.raises(UserError, match=r"already has a column called alt_CLIP.*--prefix"):
        run("out", "again", prefix="alt_")
    with pytest.raises(UserError, match=r"no nope column.*DESCRIPTION, alt, jpg"):
        run("in", "again", caption_column="nope")


def test_subdirectories_keep_their_own_schemas_and_can_be_done_in_turn(run, tmp_path):
    write_mds(tmp_path / "in/a", ["one", "two", "three"])
    write_mds(tmp_path / "in/b/x", ["four"], "caption", {Column("n", "uint8", 1): lambda n: b"\7"})
    write_mds(tmp_path / "in/c", ["five"])
    run(subdirs=("b/x",))
    assert captions(tmp_path / "out", "n") == captions(tmp_path / "out/b/x", "n") == [7]
    run(subdirs=("c", "a/"))
    assert captions(tmp_path / "out/a") == ["one", "two", "three"]
    assert [len(row) for row in read_latents(tmp_path / "out")] == [5, 5, 5, 6, 5]
    index = (tmp_path / "out/index.json").read_bytes()
    assert run().num_computed == 0
    assert (tmp_path / "out/index.json").read_bytes() == index
    shutil.rmtree(tmp_path / "in/c")
    run()
    assert not snapshot(tmp_path / "out/c")
    for subdirs, message in [(("z",), "does not exist"), (("a", "z"), "no subdirectory z")]:
        with pytest.raises(UserError, match=message):
            run(subdirs=subdirs)
    with pytest.raises(UserError, match="must lie in the source"):
        run(subdirs=("../in",))


def test_any_other_source_gives_a_row_for_each_caption(run, tmp_path):
    write_images(tmp_path / "in", ["one", ["two", "deux"], "gone", "three"])
    (tmp_path / "in/2.png").unlink()
    with pytest.raises(UserError, match=r"(?s)1 of 5 .*captions\.jsonl:3: missing"):
        run(dest="in/out")
    assert not (tmp_path / "in/out/index.json").exists()
    outcome = run(dest="in/out", max_reject_rate=0.5)
    assert outcome.num_computed == 0
    rows = [(row["caption"], row["image"]) for row in read_latents(tmp_path / "in/out")]
    assert rows == [("one", png(0)), ("two", png(1)), ("deux", png(1)), ("three", png(3))]
    reject = json.loads(outcome.manifest.files["rejects.jsonl"].read())
    assert (reject["where"], reject["reason"]) == ("captions.jsonl:3", "missing")


def test_any_other_source_keeps_its_columns_too(run, tmp_path):
    write_images(tmp_path / "in", "abc")
    rows = [
        {"image": "0.png", "caption": "old", "alt": "one", "size": [1, 2], "origin": "Peru"},
        {"image": "1.png", "alt": "two"},
        {"image": "2.png", "alt": "three", "late": 0.5},
    ]
    (tmp_path / "in/captions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert run(caption_column="alt", shard_size=9).manifest.metrics["shards"] == 2
    found = list(read_latents(tmp_path / "out"))
    for n, (row, original) in enumerate(zip(found, rows, strict=True)):
        assert (row["caption"], row["image"], row["origin"]) == (row["alt"], png(n), f"{n}.png")
        assert {name: row.get(f"original_{name}", row[name]) for name in original} == original
    assert found[1]["size"] is None

    files = [("a.png", png(0)), ("a.txt", "one"), ("a.seg.png", png(1)), ("a.json", '{"n": 7}')]
    (tmp_path / "a.tar").write_bytes(tar_bytes(files))
    run("a.tar")
    (row,) = read_latents(tmp_path / "out")
    assert (row["image"], row["seg.png"], row["n"], row["origin"]) == (png(0), png(1), 7, "a.tar:a")
    assert "png" not in row

    cells = {"image": [{"bytes": png(0), "path": "a.png"}], "text": ["one"], "day": [date.min]}
    pq.write_table(pa.table(cells), tmp_path / "a.parquet")
    run("a.parquet")
    (row,) = read_latents(tmp_path / "out")
    assert (row["image"], row["text"], row["day"]) == (png(0), "one", "0001-01-01")
    assert "original_image" not in row


def test_progress_knows_how_much_is_left(clip, tmp_path):
    def reports(source):
        seen, plan = [], LatentsPlan.of(LatentsConfig(clip=clip, shard_size=2))
        write_latents(source, str(tmp_path / "out"), plan, progress=lambda *each: seen.append(each))
        return seen

    write_mds(tmp_path / "mds", CAPTIONS[:3])
    assert reports(str(tmp_path / "mds")) == [(2, 3), (3, 3)]
    assert reports(write_images(tmp_path / "files", ["a", ["b", "c"]])) == [(2, 3), (3, 3)]
    webdataset.write(examples(6), str(tmp_path / "tars"), shard_size=3)
    assert reports(str(tmp_path / "tars")) == [(2, 8), (4, 8), (6, 8), (8, 8)]


def test_a_missing_shard_is_counted_row_by_row(run, tmp_path):
    write_mds(tmp_path / "in", CAPTIONS)
    (tmp_path / "in/shard.00001.mds.gz").unlink()
    metrics = run(max_reject_rate=0.4).manifest.metrics
    assert (metrics["read"], metrics["kept"], metrics["rejected"]) == (10, 6, 4)
    assert captions(tmp_path / "out") == CAPTIONS[:4] + CAPTIONS[8:]


def test_stopped_after_three_of_five_shards_a_rerun_does_the_other_two(run, tmp_path, without_ray):
    write_mds(tmp_path / "in", CAPTIONS)
    without_ray.limit = 3
    with pytest.raises(KeyboardInterrupt):
        run()
    with pytest.raises(UserError, match="that finished"):
        read_latents(tmp_path / "out")
    (tmp_path / f"out/.{'0' * 32}.part").write_bytes(b"left by a kill")
    without_ray.limit = None
    assert run().num_computed == 2
    assert without_ray == [0, 1, 2, 3, 4]
    run(dest="whole")
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "whole")


def test_nothing_stale_is_served(run, tmp_path, without_ray):
    def redone(**settings):
        without_ray.clear()
        run(**settings)
        done = list(without_ray)
        shutil.rmtree(tmp_path / "fresh", ignore_errors=True)
        run(dest="fresh", **settings)
        assert snapshot(tmp_path / "out") == snapshot(tmp_path / "fresh")
        return done

    write_mds(tmp_path / "in", CAPTIONS[:6])
    assert redone() == [0, 1, 2]
    assert redone(workers=1) == []
    write_mds(tmp_path / "in", [*CAPTIONS[:3], "edited", *CAPTIONS[4:6]])
    assert redone() == [1]
    (tmp_path / "out/shard.00002.mds.zstd").write_bytes(b"cut")
    with pytest.raises(UserError, match=r"00002\.mds\.zstd is damaged"):
        captions(tmp_path / "out")
    assert redone() == [2]
    shutil.rmtree(tmp_path / "in")
    write_mds(tmp_path / "in", CAPTIONS[:2])
    assert redone() == []
    for seed in (1, 2):  # Other weights under the same name.
        assert redone(clip=save_tiny_clip(tmp_path / "other", seed)) == [0]
    for settings in [{"zero_padding": True}, {"compression": "gz"}, {"precision": "bfloat16"}]:
        run()
        assert redone(**settings) == [0]


def test_a_change_of_mind_that_is_interrupted_mixes_nothing(run, tmp_path, without_ray):
    write_mds(tmp_path / "in", CAPTIONS[:6])
    run()
    first = snapshot(tmp_path / "out")
    without_ray.limit = 4
    with pytest.raises(KeyboardInterrupt):
        run(zero_padding=True)
    assert not {"index.json", "manifest.json"} & set(snapshot(tmp_path / "out"))
    without_ray.limit = None
    run()
    assert snapshot(tmp_path / "out") == first


def test_values_that_overflow_float16_are_refused(run, clip, tmp_path):
    loud = shutil.copytree(clip, tmp_path / "loud")
    weights = load_file(loud / "model.safetensors")
    weights["text_model.final_layer_norm.bias"] += 1e5
    save_file(weights, loud / "model.safetensors")
    write_mds(tmp_path / "in", CAPTIONS[:1])
    with pytest.raises(UserError, match=r"CLIP_POOLED_TEXT of shard\.00000.*:1 is not finite"):
        run(clip=str(loud))
    assert run(clip=str(loud), dtype="float32").num_computed == 1


def test_a_folder_with_other_files_is_never_written_to(run, tmp_path):
    write_mds(tmp_path / "in", CAPTIONS[:1])
    before = snapshot(tmp_path / "in")
    with pytest.raises(UserError, match="new or empty folder"):
        run(dest="in")
    assert snapshot(tmp_path / "in") == before
    run()
    with pytest.raises(UserError, match="lies in the destination"):
        run("out", "out", prefix="x")


def test_another_file_system(clip, tmp_path):
    write_mds(f"memory://{tmp_path}/in", CAPTIONS[:3])
    plan = LatentsPlan.of(LatentsConfig(clip=clip))
    places = f"memory://{tmp_path}/in", f"memory://{tmp_path}/out"
    assert [write_latents(*places, plan).num_computed for _ in range(2)] == [1, 0]
    assert captions(places[1]) == CAPTIONS[:3]


def test_only_a_shard_of_the_data_is_held(run, tmp_path):
    megabyte = {Column("blob", "bytes"): lambda n: bytes([n]) * 2**20}
    write_mds(tmp_path / "in", ["a"] * 60, extra=megabyte, per_shard=2)
    write_mds(tmp_path / "warm", ["a"])
    run("warm", "warmed")
    tracemalloc.start()
    try:
        assert run().manifest.metrics["shards"] == 30
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()
