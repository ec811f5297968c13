"""An incremental scan gives what a full scan gives."""

import random
import shutil

import pytest

from infra import storage
from infra.errors import UserError
from infra.storage.manifest import Manifest
from tasks.data.formats import webdataset
from tasks.data.formats.common import Example
from tasks.data.ingest import history, samples, scans
from tasks.data.shards import SPLITS, read_index
from tests.data.formats.support import pixels, png
from tests.data.support import write
from tests.data.test_sharding import COUNT, Dataset, contents, digests, shard

_REPORTED = ("reasons", "spreads", "by_source", "notes", "split_files")


@pytest.fixture(autouse=True)
def counted(monkeypatch):
    """Small datasets count as large here. Gives the size of each ledger that samples come from."""
    monkeypatch.setattr(scans, "_LARGE", 1)
    monkeypatch.setattr(history, "_PIECE_ROWS", 16)
    monkeypatch.setattr(history, "_SMALL_PIECE_BYTES", 4096)
    sizes = []
    make_samples = samples.make_samples

    def counting(ledger, cutoff):
        sizes.append(ledger.scalar("SELECT count(*) FROM rows"))
        return make_samples(ledger, cutoff)

    monkeypatch.setattr(samples, "make_samples", counting)
    return sizes


def facts(shards):
    """All that does not depend on which tar an image is in."""
    manifest = shards.manifest
    indexes = {s: [read_index(each.index) for each in shards.shards(s)] for s in SPLITS}
    return {
        "digests": digests(shards),
        "images": [contents(shards, [split]).keys() for split in SPLITS],
        "samples": {
            split: sorted(tuple(r.values()) for t in own for r in t.select(range(3)).to_pylist())
            for split, own in indexes.items()
        },
        "counts": {name: n for name, n in manifest.metrics.items() if name != "decoded"},
        "rejects": sorted(map(str, read_index(manifest.files["rejects"]).to_pylist())),
        "report": [manifest.details[name] for name in _REPORTED],
    }


def change(data, chance, number):
    row = chance.choice(data.rows)
    name = f"new-{number}.png"
    kind = chance.choice(
        ["add", "add", "add", "copy", "remove", "edit", "repeat", "overwrite", "spoil", "miss"]
    )
    if kind in ("add", "copy", "miss"):
        files = {name: png(1000 + number if kind == "add" else chance.randrange(COUNT))}
        write(data.folder, {} if kind == "miss" else files)
        new = {"image_path": name, "caption": f"n{number}", "set": chance.randrange(12)}
        data.rows.insert(chance.randrange(len(data.rows)), new)
    elif kind == "remove":
        data.rows.remove(row)
    elif kind == "edit":
        row["caption"] += "!"
    elif kind == "repeat":
        data.rows.append(row | chance.choice([{}, {"caption": "another"}]))
    else:
        write(data.folder, {row["image_path"]: png(2000 + number) if kind == "overwrite" else b"?"})


@pytest.mark.parametrize("seed", range(3))
def test_nights_of_random_changes_end_as_a_first_run_does(tmp_path, counted, monkeypatch, seed):
    data = Dataset(tmp_path)
    chance = random.Random(seed)
    settings = {"max_reject_rate": 0.5, "shard_size": 16, "eval_fraction": 0.3}
    settings |= [{}, {"group_column": "set"}, {"codec": "lossless"}][seed]
    data.shard(**settings)
    for night in range(10):
        for number in range(3):
            change(data, chance, 3 * night + number)
        data.save()
        counted.clear()
        found, _ = data.shard(**settings)
        assert len(counted) == 2 and max(counted) < COUNT / 2
        assert facts(found) == facts(shard(data.folder, tmp_path / f"{night}", **settings)[0])

    monkeypatch.setattr(scans, "_MOST_CHANGED", -1)
    data.save()
    whole, ran = data.shard(mapper=None, **settings)
    assert (whole.manifest.uri, ran, counted[-1]) == (found.manifest.uri, False, len(data.rows))


def test_containers_come_and_go(tmp_path, counted, monkeypatch):
    def put(number, images):
        examples = [
            Example(f"{n}", png(n)[: None if n % 7 else 40], (f"c{n} in {number}",)) for n in images
        ]
        (made,) = webdataset.write(examples, str(tmp_path / "made"), shard_size=100)
        storage.copy(made, str(tmp_path / "data" / f"{number:03}.tar"))
        shutil.rmtree(tmp_path / "made")

    def run(root, **options):
        return shard(tmp_path / "data", tmp_path / root, max_reject_rate=0.5, **options)

    for number in range(12):
        put(number, range(5 * number, 5 * number + 5))
    run("root")
    changes = [
        lambda: put(12, [3, 14, 70, 71, 72]),  # Two are in other tars too.
        (tmp_path / "data" / "000.tar").unlink,
        lambda: put(5, [25, 26, 80]),
        lambda: put(0, range(5)),
    ]
    for night, each in enumerate(changes):
        each()
        counted.clear()
        found, _ = run("root")
        assert len(counted) == 2 and max(counted) < 25
        assert facts(found) == facts(run(f"{night}")[0])
    monkeypatch.setattr(scans, "_MOST_CHANGED", -1)
    write(tmp_path / "data", {"notes.md": "A change that no sample shows."})
    assert facts(run("root", mapper=None)[0]) == facts(found)


def test_a_small_change_rewrites_few_pieces_and_indexes(tmp_path):
    data = Dataset(tmp_path)

    def files():
        output = data.shard()[0].manifest
        (kept,) = (tmp_path / "storage/shards/sources").iterdir()
        return {*output.files.values(), *Manifest.load(str(kept)).files.values()}

    before = files()
    data.rows[9]["caption"] = "edited"
    data.save()
    names = [each.url.rpartition("/")[2].partition("-")[0] for each in files() - before]
    # Each table rewrites the piece that had the row, and its last piece.
    assert max(map(names.count, names)) <= 2 < sum("/rows-" in each.url for each in before)
    assert names.count("train") + names.count("eval") == 1


def test_data_that_have_not_changed_keep_the_digests_of_format_1(tmp_path, counted):
    data = Dataset(tmp_path)
    before = digests(data.shard(image_ids="resized")[0])
    data.rows[5]["caption"] += "!"
    data.save()
    counted.clear()
    after = digests(data.shard(mapper=None)[0])
    assert (counted, after[0] == before[0], after[1] == before[1]) == ([1, 1], True, False)


def test_a_change_that_empties_a_split_moves_the_cutoff(tmp_path):
    data = Dataset(tmp_path)
    held_out = contents(data.shard(eval_fraction=0.08)[0], ["eval"]).values()
    data.rows = [row for row in data.rows if [row["caption"]] not in held_out]
    data.save()
    assert data.shard(eval_fraction=0.08)[0].manifest.metrics["num_eval"] == 1


def test_the_share_of_rejects_is_of_all_rows(tmp_path):
    data = Dataset(tmp_path)
    data.shard()
    write(data.folder, {f"{n}.png": b"?" for n in range(3)})
    assert data.shard()[0].manifest.metrics["rejected"] == 3
    write(data.folder, {f"{n}.png": b"?" for n in range(3, 7)})
    with pytest.raises(UserError, match="7 of 60 rows"):
        data.shard()


@pytest.mark.parametrize("large", [1, 10**6])
def test_twenty_nights_leave_few_small_shards(tmp_path, monkeypatch, large):
    monkeypatch.setattr(scans, "_LARGE", large)
    data = Dataset(tmp_path)
    for night in range(20):
        for number in range(COUNT + 5 * night, COUNT + 5 * night + 5):
            write(data.folder, {f"{number}.png": png(number)})
            data.rows.append({"image_path": f"{number}.png", "caption": f"c{number}"})
        data.save()
        shards, _ = data.shard(shard_size=128)
        assert shards.manifest.metrics["decoded"] == (5 if night else COUNT + 5)
    assert all(len(shards.shards(split)) <= 6 for split in SPLITS)
    assert contents(shards) == {pixels(n).tobytes(): [f"c{n}"] for n in range(COUNT + 100)}
