"""Datasets as their makers lay them out. Each has a barn and a lake, and must give just those."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infra.errors import UserError
from tests.data.formats.support import pixels, png, tar_bytes
from tests.data.support import jsonl, parquet, read, workbook, write

BARN = png(0)
LAKE = png(1)
OTHER = png(2)
FOLDERS = {"june/a.png": BARN, "july/b.png": LAKE}
FLAT = {"images/a.png": BARN, "images/b.png": LAKE}
STALE = {"june/a.txt": "old", "july/b.txt": "old"}
PAIRS = [("june/a.png", "a barn"), ("july/b.png", "a lake")]
SHOP = [{"shot": path, "title": text} for path, text in PAIRS]
EMBEDDED = [
    {"image": {"bytes": BARN}, "text": "a barn"},
    {"image": {"bytes": LAKE}, "text": "a lake"},
]
CLASSES = {"kind": {"_type": "ClassLabel", "names": ["lake", "barn"]}}
NUMBERED = [{"image": BARN, "kind": 1}, {"image": LAKE, "kind": 0}]
FAILED = [
    {"caption": "lost", "status": "failed_to_download", "jpg": None},
    {"caption": "a barn", "status": "success", "jpg": BARN},
    {"caption": "a lake", "status": "success", "jpg": LAKE},
]


def arrow(rows, writer=pa.ipc.new_stream, metadata=None):
    table = pa.Table.from_pylist(rows, metadata=metadata)
    file = io.BytesIO()
    with writer(file, table.schema) as opened:
        opened.write_table(table)
    return file.getvalue()


def tar(files):
    return {"data.tar.gz": tar_bytes(files.items(), "w:gz")}


def lines(form):
    return "".join(form.format(path, text) + "\n" for path, text in PAIRS)


def karpathy(*rows):
    rows = [{"filepath": f, "filename": n, "sentences": [{"raw": text}]} for f, n, text in rows]
    return json.dumps({"images": rows, "dataset": "coco"})


def chat(text):
    turns = [("human", "<image>\nDescribe it."), ("gpt", text), ("human", "Cows?"), ("gpt", "No.")]
    return [{"from": who, "value": said} for who, said in turns]


def messages(text):
    turns = [("user", "Describe it."), ("assistant", text)]
    return [{"role": who, "content": [{"type": "text", "text": said}]} for who, said in turns]


TREES = {"images/x/1.png": BARN, "images/y/1.png": LAKE}
TREES |= {"text/x/1.txt": "a barn", "text/y/1.txt": "a lake"}
LAYOUTS = {
    "parallel trees": TREES | {"classes.txt": "1 x\n2 y", "README.txt": "Birds."},
    "captions beside boxes": TREES | {"labels/x/1.txt": "0 0.5 0.5 0.1 0.1"},
    "flat captions": FOLDERS | {"captions/a.txt": "a barn", "captions/B.png.caption": "a lake"},
    "a tree of JSON": FLAT
    | {"meta/a.json": '{"caption": "a barn"}', "meta/b.json": '{"caption": "a lake"}'},
    "a folder for each": {"1/image.png": BARN, "1/caption.txt": "a barn"}
    | {"2/photo.png": LAKE, "2/metadata.json": '{"prompt": "a lake"}'},
    "flickr": FLAT | {"Flickr.token.txt": "a.png#0\ta barn\nb.png#0\ta lake", "train.txt": "a.png"},
    "flickr 30k": FLAT | {"results.token": "a.png#0\ta barn\nb.png#4\ta lake"},
    "tabs": FOLDERS | {"notes/list.txt": lines("{}\t{}")},
    "colons": FOLDERS | {"od-captions.txt": lines("{} : {}")},
    "spaces": FOLDERS | {"train.txt": lines("{} {}")},
    "bars": FOLDERS | {"train.txt": lines("{}|{}")},
    "names in two folders": FOLDERS | {"c.csv": "image,caption\na.png,a barn\nb.png,a lake"},
    "kohya": FOLDERS
    | {"meta_cap.json": '{"a": {"caption": "a barn"}, "b": {"caption": "a lake"}}'},
    "workbook": FOLDERS
    | {"Shop.XLSX": workbook(about=[["By us"]], rows=[["Autumn"], [], ["File", "Text"], *PAIRS])},
    "workbook of numbers": {"x/1.png": BARN, "x/2.png": LAKE}
    | {
        "c.xlsx": workbook(
            a=[["image", "text"], [1, "a barn"]], b=[["text", "file"], ["a lake", 2]]
        )
    },
    "a table before its draft": FOLDERS
    | {"c.csv": lines("{},{}"), "c.xlsx": workbook(a=[["june/a.png", "old"]])},
    "save_to_disk": {"train/data-00000-of-00001.arrow": arrow(EMBEDDED), "dataset_dict.json": "{}"}
    | {"train/state.json": "{}", "train/cache-01.arrow": arrow([{"indices": 0}])},
    "arrow file": {"data.arrow": arrow(EMBEDDED, pa.ipc.new_file)},
    "img2dataset": {"00000.parquet": parquet(FAILED)},
    "karpathy": {"images/train/1.png": BARN, "images/val/1.png": LAKE}
    | {"dataset.json": karpathy(("train", "1.png", "a barn"), ("val", "1.png", "a lake"))},
    "karpathy in one folder": FLAT
    | {"dataset.json": karpathy(("train", "a.png", "a barn"), ("val", "b.png", "a lake"))},
    "llava": FOLDERS
    | {"chat.json": json.dumps([{"image": p, "conversations": chat(t)} for p, t in PAIRS])},
    "messages": FOLDERS
    | {"chat.jsonl": jsonl({"images": [p], "messages": messages(t)} for p, t in PAIRS)},
    "controlnet": FOLDERS
    | {"edge.png": OTHER}
    | {"prompt.json": jsonl({"source": "edge.png", "target": p, "prompt": t} for p, t in PAIRS)},
    "middle words": tar(
        {"0.input.png": BARN, "0.txt": "a barn", "1.input.png": LAKE, "1.output.txt": "a lake"}
    ),
    "a tar with a manifest": tar(FOLDERS | {"c.csv": "image,caption\n" + lines("{},{}")}),
    "a tar of trees": tar(TREES),
}
LABELLED = {
    "kohya's repeats": {"img/10_barn/a.png": BARN, "img/5_lake/b.png": LAKE},
    "mpo": {"barn/a.png": BARN, "lake/b.MPO": LAKE},
    "files without captions": {"barn/a.png": BARN, "lake/b.png": LAKE, "LICENSE.txt": "MIT terms"}
    | {"README.md": "Ours.", "classes.txt": "barn\nlake", "train.txt": "barn/a.png 0\nlake/b.png 1"}
    | {"id2label.json": '{"a": "lake", "b": "barn"}', "dataset_info.json": '{"by": "us two"}'},
    "labels": {
        "a.parquet": parquet([{"image": BARN, "labels": "barn"}, {"image": LAKE, "labels": "lake"}])
    },
    "the only class": {
        "a.parquet": arrow(
            NUMBERED, pq.ParquetWriter, {"huggingface": json.dumps({"info": {"features": CLASSES}})}
        )
    },
    "classes beside": {"a.arrow": arrow(NUMBERED)}
    | {"dataset_info.json": json.dumps({"features": CLASSES})},
}


def expected(prefix=""):
    return {pixels(0).tobytes(): [f"{prefix}a barn"], pixels(1).tobytes(): [f"{prefix}a lake"]}


@pytest.mark.parametrize("name", LAYOUTS)
def test_captions_are_found_and_their_files_are_named(tmp_path, name):
    found = read(write(tmp_path, LAYOUTS[name]))
    assert (found.samples, found.rejects) == (expected(), [])
    assert set() < set(found.captions_from) <= LAYOUTS[name].keys()


@pytest.mark.parametrize("name", LABELLED)
def test_labels_make_captions_where_there_are_none(tmp_path, name):
    found = read(write(tmp_path, LABELLED[name]))
    assert (found.samples, found.rejects) == (expected("a photo of "), [])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.txt", "a barn\na lake"),
        ("june/notes.txt", "shot at the barn"),
        ("meta/shop.csv", "shot,title\njune/a.png,a barn"),
        ("texts.json", '["a barn", "a lake"]'),
        ("shop.xlsx", workbook(a=[["id", "words"], [7, "a barn"]])),
        ("damaged.xlsx", b"PK"),
        ("texts.yaml", "a: a barn"),
        ("text.pkl", b"\x80"),
        ("captions.md", "a barn"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_folder_names_are_not_used_while_files_lie_unread(tmp_path, name, content):
    write(tmp_path, FOLDERS | {name: content})
    with pytest.raises(UserError, match=rf"{name}.*data\.format=folders"):
        read(tmp_path)
    assert read(tmp_path, format="folders").captions == ["a photo of a july", "a photo of a june"]


def test_an_image_never_gets_the_caption_of_a_namesake(tmp_path):
    files = {"images/x/1.png": BARN, "images/y/1.png": LAKE, "text/x/1.txt": "a barn"}
    found = read(write(tmp_path, files | {"images/z/2.png": OTHER, "text/x/2.txt": "a hill"}))
    assert found.samples == {pixels(0).tobytes(): ["a barn"]}
    assert found.passed_over == "caption files that belong to no one image: 1 (text/x/2.txt)"


def test_two_images_in_a_sample_of_a_tar_need_a_choice(tmp_path):
    write(tmp_path, tar({"0.input.png": OTHER, "0.output.png": BARN, "0.txt": "a barn"}))
    assert "input.png, output.png" in read(tmp_path).problem
    assert read(tmp_path, image_column="output.png").samples == {pixels(0).tobytes(): ["a barn"]}


@pytest.mark.parametrize("others", [{}, STALE], ids=["folders", "sidecars"])
@pytest.mark.parametrize(
    "manifest",
    [
        {"meta/shop.csv": "shot,title\n" + lines("{},{}")},
        {"meta/shop.txt": "shot\ttitle\n" + lines("{}\t{}")},
        {"shop.jsonl": jsonl(SHOP)},
        {"shop.parquet": parquet(SHOP)},
        {"shop.xlsx": workbook(a=[["shot", "title"], *PAIRS])},
    ],
    ids=min,
)
def test_a_named_column_decides_the_format(tmp_path, manifest, others):
    found = read(write(tmp_path, FOLDERS | others | manifest), image_column="shot")
    assert (found.samples, found.captions_from) == (expected(), list(manifest))


@pytest.mark.parametrize("form", ["{1}, red\t{0}", "{0}\t{1}, red", "{1}, red;{0}", "{0},{1}, red"])
def test_a_comma_in_a_table_without_a_header_is_text(tmp_path, form):
    text = lines(form) + form.replace(", red", "").format("c.png", "a hill")
    write(tmp_path, FOLDERS | {"c.png": OTHER, "train.tsv": text})
    assert read(tmp_path / "train.tsv").captions == ["a barn, red", "a hill", "a lake, red"]


@pytest.mark.parametrize("pack", [dict, tar])
def test_a_file_of_several_lines(tmp_path, pack):
    files = {"a.png": BARN, "a.txt": "A barn.\r\nLighting: dusk", "b.png": LAKE}
    files |= {"b.txt": "a lake\nfor sale", "b.json": json.dumps({"caption": "a lake\nfor sale"})}
    write(tmp_path, pack(files | {"c.png": OTHER, "c.txt": "a hill\na green hill\n"}))
    found = read(tmp_path)
    hills = ["a green hill", "a hill"]
    assert found.captions == ["A barn. Lighting: dusk", *hills, "a lake for sale"]
    assert (found.split_files, "taken for one text: 1," in found.notes) == (1, True)
    whole = read(tmp_path, caption_per_line=False)
    assert whole.captions == ["A barn. Lighting: dusk", "a hill a green hill", "a lake for sale"]
    assert (whole.split_files, whole.notes) == (0, "")
    assert {"for sale", "A barn."} < set(read(tmp_path, caption_per_line=True).captions)


def test_files_that_are_passed_over_are_noted(tmp_path):
    files = {"a.png": BARN, "a.txt": "barn, red", "a.caption": "a barn", "a.CR2": b"raw"}
    found = read(write(tmp_path, files))
    assert found.captions == ["barn, red"]
    assert "beside a .txt file: 1 (a.caption)" in found.passed_over
    assert "not read: 1 (a.CR2)" in found.passed_over
