"""Manifests as people save them, and our parsers against the standard library's writers."""

import csv
import io
import json

import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from infra.errors import UserError
from tasks.data.config import DataConfig
from tasks.data.sources.base import Reject
from tasks.data.sources.tables.csv_rows import csv_rows
from tasks.data.sources.tables.json_rows import json_rows
from tests.data.formats.support import png, seeded, tar_bytes
from tests.data.support import EXPECTED, ROWS, images, jsonl, read, table, write

CONFIG = DataConfig()
LOOSE = [
    {" Image Path ": r["image_path"].replace("/", "\\"), "CAPTION": r["caption"]} for r in ROWS
]
BARE = [row | {"image_path": row["image_path"].removesuffix(".png")} for row in ROWS]
FORMS = {
    "plain.jsonl": jsonl(ROWS),
    "crlf.jsonl": "\r\n" + jsonl(ROWS).replace("\n", "\r\n\r\n"),
    "loose.jsonl": jsonl(LOOSE),
    "bare.jsonl": jsonl(BARE),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "lines.json": jsonl(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "mapping.json": json.dumps({row["image_path"]: row["caption"] for row in ROWS}),
    "semicolons.csv": table(ROWS, ";"),
    "titled.csv": "My images, autumn\r\n\r\n" + table(ROWS, ";"),
    "hinted.csv": "sep=;\r\n" + table(ROWS, ";"),
    "quoted.csv": table(LOOSE, quoting=csv.QUOTE_ALL),
    "mac.csv": table(ROWS, lineterminator="\r"),
    "blank-rows.csv": table(BARE, lineterminator="\n,\n\n"),
    "tabs.csv": table(ROWS, "\t"),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("name", FORMS)
def test_any_form_gives_the_same_samples(tmp_path, name, encoding):
    found = read(write(tmp_path, images() | {name: FORMS[name].encode(encoding)}))
    assert (found.samples, found.rejects) == (EXPECTED, [])


@pytest.mark.parametrize("name", ["c.csv", "c.jsonl", "img/0.txt"])
def test_windows_1252(tmp_path, name):
    row = ROWS[0] | {"caption": "a café’s €5 crème"}
    text = {"csv": table([row]), "jsonl": jsonl([row]), "txt": row["caption"]}[name.split(".")[1]]
    write(tmp_path, {"img/0.png": images()["img/0.png"], name: text.encode("cp1252")})
    assert read(tmp_path).captions == [row["caption"]]


def test_a_stray_quote_does_not_swallow_the_rows_after_it(tmp_path):
    lines = ["image_path,caption", 'img/0.png,"open', "img/1.png,one", "img/2.png,two"]
    found = read(write(tmp_path, images() | {"c.csv": "\n".join(lines)}))
    assert (found.captions, found.rejects) == (["one", "two"], [("c.csv:2", "malformed")])


def test_an_unquoted_comma_never_shortens_a_caption_silently(tmp_path):
    lines = ["image_path,caption", "img/1.png,one", "img/0.png,a cat, asleep", "img/2.png,two"]
    found = read(write(tmp_path, images() | {"c.csv": "\n".join(lines)}))
    assert (found.captions, found.rejects) == (["a cat, asleep", "one", "two"], [])
    lines = ["image_path,caption,year", "img/1.png,one,2020", "img/0.png,a cat, asleep,2021"]
    found = read(write(tmp_path, {"c.csv": "\n".join(lines)}))
    assert (found.captions, found.rejects) == (["one"], [("c.csv:3", "malformed")])


def test_a_named_encoding_wins_and_a_detected_one_is_noted(tmp_path):
    write(tmp_path / "gbk", {"0.png": png(0), "0.txt": "小猫".encode("gbk")})  # Also valid UTF-8.
    assert read(tmp_path / "gbk", encoding="gbk").captions == ["小猫"]
    files = [("0.png", png(0)), ("0.txt", "猫".encode("iso2022_jp"))]  # Also valid ASCII.
    write(tmp_path / "jis", {"0.tar": tar_bytes(files)})
    assert read(tmp_path / "jis", encoding="iso2022_jp").captions == ["猫"]
    text = table([ROWS[0] | {"caption": "кошка спит на диване"}])
    write(tmp_path / "ru", images() | {"c.csv": text.encode("cp1251")})
    found = read(tmp_path / "ru")
    assert (found.captions, "read as cp1251" in found.notes) == (["кошка спит на диване"], True)
    for encoding in ("utf-8", "klingon"):
        with pytest.raises(UserError, match=r"data\.encoding"):
            read(tmp_path / "ru", encoding=encoding)
    assert read(tmp_path / "ru", encoding="cp1251").captions == ["кошка спит на диване"]


@pytest.mark.parametrize(
    ("text", "caption"),
    [
        ('[{"image": "img/0.png", "score": NaN, "caption": "a\tcat"},]', "a cat"),
        ('[\n{"image": "img/0.png",\n"caption": "a cat, ]",\n},\n]', "a cat, ]"),
        (r'[{"image": "img/0.png", "caption": "\ud83d\udc31 cut \ud83d"}]', "🐱 cut"),
        ('[{"image": "img/0.png", "hash": 99999999999999999999, "caption": 1.5}]', "1.5"),
        ('{\n"image": "img/0.png",\n"caption": ["a cat"]}', "a cat"),
    ],
)
def test_json_as_python_and_people_write_it(tmp_path, text, caption):
    found = read(write(tmp_path, images() | {"c.json": text}))
    assert (found.captions, found.rejects) == ([caption], [])


def test_a_json_row_has_the_line_on_which_it_starts():
    rows = [{"image": f"{n}.png", "caption": "🐱 " * 9} for n in range(2000)]
    found = list(json_rows(io.StringIO(json.dumps(rows[:3], indent=1)), "c.json", CONFIG))
    assert [where for where, _ in found] == ["c.json:2", "c.json:6", "c.json:10"]
    assert parsed(json_rows, json.dumps(rows), "c.json") == rows  # One line, in many pieces.


@pytest.mark.parametrize(
    "text", ["", f"// mine\n{json.dumps(ROWS)}", json.dumps([{"shot": "img/0.png", "words": "a"}])]
)
def test_an_unusable_manifest_is_not_replaced_by_folder_names(tmp_path, text):
    found = read(write(tmp_path, images() | {"list.json": text}))
    assert (found.captions, bool(found.problem)) == ([], True)


def test_a_file_of_settings_leaves_class_folders_alone(tmp_path):
    found = read(write(tmp_path, images("cat/") | {"info.json": '{"version": 2}'}))
    assert set(found.captions) == {"a photo of a cat"}


def test_terminal_colours_are_taken_out_of_captions(tmp_path):
    rows = [ROWS[0] | {"caption": "a \x1b[1;32mgreen\x1b[0m hat"}]
    assert read(write(tmp_path, images() | {"c.jsonl": jsonl(rows)})).captions == ["a green hat"]


pieces = st.sampled_from([*"ab ,;|\t\"'\\{}[]:é猫\n", "1.png"])
texts = st.lists(pieces, min_size=1).map("".join).filter(str.strip)
rows = st.lists(texts, min_size=1, max_size=8).map(
    lambda captions: [{"image_path": f"{n}.png", "caption": c} for n, c in enumerate(captions)]
)


def parsed(parser, text, name):
    found = list(parser(io.StringIO(text), name, CONFIG))
    return [each if isinstance(each, Reject) else each[1] for each in found]


def words(found):
    return [(row["image_path"], row["caption"].split()) for row in found]


@seeded
@example(
    [{"image_path": "0.png", "caption": "a\n1.png, b\n" + "c\n" * 300}], ",", csv.QUOTE_MINIMAL
)
@example([{"image_path": "0.png", "caption": ' "a" b'}], ",", csv.QUOTE_MINIMAL)
@given(rows, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_any_table_reads_back(rows, delimiter, quoting):
    assume(not any(row["caption"].strip().startswith("[") for row in rows))  # A list of captions.
    text = table(rows, delimiter, quoting=quoting, lineterminator="\n")
    assert words(parsed(csv_rows, text, "c.csv")) == words(rows)


@seeded
@given(rows, st.sampled_from([None, 0, 2]), st.booleans())
def test_any_json_reads_back(rows, indent, escape):
    text = json.dumps(rows, indent=indent, ensure_ascii=escape)
    assert parsed(json_rows, text, "c.json") == rows
    assert parsed(json_rows, jsonl(rows), "c.jsonl") == rows


@seeded
@given(rows, st.data())
def test_cut_json_gives_true_rows_and_then_a_reject(rows, data):
    text = json.dumps(rows, indent=1)
    *kept, last = parsed(json_rows, text[: data.draw(st.integers(1, len(text) - 1))], "c.json")
    kept = [row for row in kept if not isinstance(row, Reject)]
    assert isinstance(last, Reject)
    assert kept == rows[: len(kept)]


@seeded
@given(st.text(st.sampled_from('a1 ,;\t"\\{}[]:\n\0.'), max_size=60))
def test_no_text_crashes_a_parser(text):
    for parser, name in [(csv_rows, "c.csv"), (json_rows, "c.json"), (json_rows, "c.jsonl")]:
        assert all(isinstance(each, dict | Reject) for each in parsed(parser, text, name))
