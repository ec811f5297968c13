"""Passing over the rows that the last run read gives what reading every row gives."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from infra.errors import UserError
from infra.text import likeliest_encoding
from tasks.data.ingest import scans, sharding
from tasks.data.scratch import read_rows
from tasks.data.sources import text
from tasks.data.sources.tables import paths
from tests.data.formats.support import png
from tests.data.support import jsonl, parquet, table, workbook, write, zipped
from tests.data.test_changes import facts
from tests.data.test_sharding import contents, shard

COUNT = 40
WRITERS = {
    "c.jsonl": jsonl,
    "c.csv": table,
    "c.tsv": lambda rows: table(rows, "\t"),
    "c.json": lambda rows: json.dumps(rows, indent=1),
    "c.parquet": parquet,
}


@pytest.fixture(autouse=True)
def parsed(monkeypatch):
    """Small tables count as large here. Gives the place of each row that became a record."""
    monkeypatch.setattr(scans, "_LARGE", 1)
    monkeypatch.setattr(paths, "_SAMPLED_ROWS", 2)
    places = []
    to_record = paths.to_record

    def noting(where, *arguments, **options):
        places.append(where)
        return to_record(where, *arguments, **options)

    monkeypatch.setattr(paths, "to_record", noting)
    return places


def some_rows(prefix="img/"):
    return [{"file": f"{prefix}{n}.png", "caption": f"café, {n}"} for n in range(COUNT)]


def some_images(prefix="img/"):
    return {f"{prefix}{n}.png": png(n) for n in range(COUNT)}


def outcome(source, root, **options):
    try:
        shards, _ = shard(source, root, shard_size=64, max_reject_rate=0.9, **options)
    except UserError as error:
        return str(error)
    return facts(shards) | {"passed over": shards.manifest.details["passed_over"]}


@pytest.mark.parametrize(
    ("name", "as_file"), [*((each, False) for each in WRITERS), ("c.csv", True)]
)
def test_only_the_rows_that_changed_are_parsed(tmp_path, parsed, name, as_file):
    rows = some_rows()
    folder = write(tmp_path / "data", some_images() | {name: WRITERS[name](rows)})
    source = folder / name if as_file else folder
    outcome(source, tmp_path / "root")

    rows[20]["caption"] = "edited"
    del rows[10]
    rows.append({"file": "img/new.png", "caption": "new"})
    write(folder, {name: WRITERS[name](rows), "img/new.png": png(99), "img/5.png": png(98)})
    (folder / "img/6.png").unlink()
    parsed.clear()
    found = outcome(source, tmp_path / "root")
    assert len(parsed) == 2 + 3  # The first rows, which show how paths are written, and three more.
    assert found["counts"]["rejected"] == 1
    assert found == outcome(source, tmp_path / "first")


def test_rows_are_passed_over_whether_their_images_are_zipped_or_on_the_web(tmp_path, parsed, web):
    write(web.folder, some_images())
    folder = write(tmp_path / "data", {"img.zip": zipped(some_images(""))})
    rows = some_rows("img.zip/")[:20] + some_rows(f"{web.url}/img/")[20:]
    for caption in ("one", "two"):
        rows[30]["caption"] = caption
        write(folder, {"c.jsonl": jsonl(rows)})
        parsed.clear()
        shards, _ = shard(folder / "c.jsonl", tmp_path / "root")
    assert parsed == ["c.jsonl:1", "c.jsonl:2", "c.jsonl:31"]
    assert len(contents(shards)) == COUNT

    write(web.folder, {"img/25.png": png(99)})
    assert (
        shard(folder / "c.jsonl", tmp_path / "root", version=2)[0].manifest.metrics["decoded"] == 1
    )


def test_the_same_lines_under_another_header_are_read_again(tmp_path):
    lines = "".join(f"img/{n}.png,a cat {n},a dog {n}\n" for n in range(COUNT))
    write(tmp_path / "data", some_images())
    for header, animal in [("file,caption,other\n", "cat"), ("file,other,caption\n", "dog")]:
        write(tmp_path / "data", {"c.csv": header + lines})
        shards, _ = shard(tmp_path / "data", tmp_path / "root")
        assert all(animal in caption for (caption,) in contents(shards).values())


def test_a_path_without_its_suffix_is_looked_for_again(tmp_path):
    rows = [row | {"file": row["file"].removesuffix(".png")} for row in some_rows()]
    folder = write(tmp_path / "data", some_images() | {"c.jsonl": jsonl(rows)})
    shard(folder, tmp_path / "root")
    write(folder, {"img/9.jpg": png(99)})
    rejects = shard(folder, tmp_path / "root")[0].manifest.files["rejects"]
    assert [where for where, *_ in read_rows(Path(rejects.url))] == ["c.jsonl:10"]


def test_the_first_test_row_makes_a_split_of_the_rows_that_were_passed_over(tmp_path):
    rows = [row | {"split": "train"} for row in some_rows()]
    folder = write(tmp_path / "data", some_images() | {"c.jsonl": jsonl(rows)})
    assert outcome(folder, tmp_path / "root")["counts"]["num_eval"] > 1
    rows[7]["split"] = "test"
    write(folder, {"c.jsonl": jsonl(rows)})
    assert outcome(folder, tmp_path / "root")["counts"]["num_eval"] == 1


def test_a_row_that_moves_to_the_sheet_of_test_images_is_held_out(tmp_path):
    header = ["file", "caption"]
    rows = [list(row.values()) for row in some_rows()]
    folder = write(tmp_path / "data", some_images())
    for num_test in (4, 5):
        book = workbook(train=[header, *rows[:-num_test]], test=[header, *rows[-num_test:]])
        write(folder, {"c.xlsx": book})
        assert outcome(folder, tmp_path / "root")["counts"]["num_eval"] == num_test


PLACES = st.integers(0, COUNT - 6)
FILES = st.builds(
    str.format,
    st.sampled_from(["img/{}.png", "img/{}.png", "img/{}", "IMG/{}.PNG", "./img/{}.png", "{}"]),
    st.integers(0, COUNT + 1),
)
EDITS = st.one_of(
    st.tuples(st.just("caption"), PLACES, st.text(' a,"\n\té猫', max_size=5)),
    st.tuples(st.just("file"), PLACES, FILES),
    st.tuples(st.just("split"), PLACES, st.sampled_from(["train", "test", ""])),
    st.tuples(st.sampled_from(["repeat", "move", "remove", "overwrite", "test"]), PLACES, PLACES),
    st.tuples(st.sampled_from(["spoil", "delete", "add"]), PLACES, st.none()),
)


def apply(edit, rows, folder):
    kind, place, value = edit
    if kind in ("caption", "file", "split"):
        rows[place][kind] = value
    elif kind == "repeat":
        rows.insert(value, dict(rows[place]))
    elif kind == "test":
        rows.insert(value, rows[place] | {"split": "test"})
    elif kind == "move":
        rows.insert(value, rows.pop(place))
    elif kind == "remove":
        del rows[place]
    elif kind == "delete":
        (folder / f"img/{place}.png").unlink(missing_ok=True)
    elif kind == "add":
        write(folder, {f"img/{COUNT + place % 2}.png": png(100 + place)})
    else:
        write(folder, {f"img/{place}.png": png(value) if kind == "overwrite" else b"?"})


@settings(max_examples=6, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    name=st.sampled_from(list(WRITERS)),
    has_split=st.booleans(),
    has_eval_source=st.booleans(),
    nights=st.lists(st.lists(EDITS, min_size=1, max_size=2), min_size=2, max_size=3),
)
def test_any_edits_end_as_they_do_when_every_row_is_read(name, has_split, has_eval_source, nights):
    rows = some_rows()
    for number, row in enumerate(rows):
        row["split"] = "test" if has_split and number % 5 == 4 else "train"
    rows += [dict(rows[8]), rows[12] | {"caption": "a second"}]
    with tempfile.TemporaryDirectory() as temp:
        folder = write(Path(temp, "data"), some_images())
        held_out = write(Path(temp, "other"), {"cat/0.png": png(200)})
        options = {"eval_source": str(held_out)} if has_eval_source else {}
        for edits in [[], *nights]:
            for edit in edits:
                apply(edit, rows, folder)
            write(folder, {name: WRITERS[name](rows)})
            with pytest.MonkeyPatch.context() as plain:
                plain.setattr(sharding, "known_rows_for", lambda *_: None)
                expected = outcome(folder, Path(temp, "plain"), **options)
            assert outcome(folder, Path(temp, "fast"), **options) == expected


@given(st.from_regex(text._PLAIN_ASCII, fullmatch=True))
def test_a_caption_that_is_taken_for_ascii_is_detected_as_such(data):
    assert data.decode(likeliest_encoding(data)) == data.decode()
