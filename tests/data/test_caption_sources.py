"""Which source of captions wins, and the forms in which tools write them."""

import io
import json

import pandas as pd
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from infra.errors import UserError
from tests.data.formats.support import pixels, png, tar_bytes
from tests.data.support import jsonl, parquet, read, workbook, write

FLAT = {"a.png": png(0), "b.png": png(1)}
CLASSES = {"barn/a.png": png(0), "lake/b.png": png(1)}
TEXTS = {"a.txt": "a barn", "b.txt": "a lake"}
BOTH = {pixels(0).tobytes(): ["a barn"], pixels(1).tobytes(): ["a lake"]}
LABELS = ["a photo of a barn", "a photo of a lake"]
SETTINGS = "Steps: 20, Sampler: Euler a, CFG scale: 7, Seed: 1"
BOX = "0 0.51 0.48 0.30 0.42\n"
DETECTIONS = {
    "images": [{"id": 1, "file_name": "a.png"}, {"id": 2, "file_name": "b.png"}],
    "annotations": [{"image_id": 1, "bbox": [1, 2, 3, 4], "category_id": 3}],
}
WITHOUT_CAPTIONS = {
    "credits.csv": "file,title,author\na.png,Autumn Glory,A. N.\nb.png,Still,B. O.",
    "list.csv": "file,title,licence\na.png,IMG_0041,CC BY\nb.png,File:My lake.jpg,CC0",
    "boxes.csv": "filename,xmin,ymin,xmax,ymax\na.png,1,2,3,4\nb.png,1,2,3,4",
    "scores.jsonl": jsonl([{"image": "a.png", "text": 5.5}, {"image": "b.png", "text": 7}]),
    "train.csv": "image,label\na.png,0\nb.png,1",
    "_annotations.coco.json": json.dumps(DETECTIONS),
}
WEAKER = WITHOUT_CAPTIONS | {
    "titles.csv": "file,title\na.png,Autumn\nb.png,Still",
    "labels.csv": "file,label\na.png,good\nb.png,bad",
    "sources.csv": "file,description,photographer\na.png,Taken in June,A. N.",
}


@pytest.mark.parametrize("name", WEAKER)
@pytest.mark.parametrize(
    "captions",
    [
        TEXTS,
        {"c.csv": "image,caption\na.png,a barn\nb.png,a lake"},
    ],
    ids=min,
)
def test_captions_win_over_a_table_of_other_things(tmp_path, name, captions):
    found = read(write(tmp_path, FLAT | captions | {name: WEAKER[name]}))
    assert (found.samples, found.rejects) == (BOTH, [])
    assert found.passed_over == f"tables: 1 ({name})"


@pytest.mark.parametrize("name", WITHOUT_CAPTIONS)
def test_a_table_without_captions_gives_way_to_classes_but_not_to_one_folder(tmp_path, name):
    table = {name: WITHOUT_CAPTIONS[name]}
    found = read(write(tmp_path / "classes", CLASSES | table))
    assert (found.captions, found.passed_over) == (LABELS, f"tables without captions: 1 ({name})")
    with pytest.raises(UserError, match=rf"{name}.*data\.caption_column"):
        read(write(tmp_path / "flat", FLAT | table))


def test_a_table_of_captions_wins_over_caption_files_unless_the_user_chooses(tmp_path):
    write(tmp_path, FLAT | TEXTS | {"c.csv": "image,caption,title\na.png,new,Autumn"})
    found = read(tmp_path)
    assert found.captions == ["new"]
    assert "caption files: 2 (such as a.txt)" in found.passed_over
    assert read(tmp_path, format="sidecars").samples == BOTH
    assert read(tmp_path, caption_column="title").captions == ["Autumn"]


def test_a_workbook_of_captions_wins_over_a_table_of_labels(tmp_path):
    book = workbook(a=[["file", "caption"], ["a.png", "a barn"], ["b.png", "a lake"]])
    files = FLAT | {"c.xlsx": book, "labels.csv": WEAKER["labels.csv"]}
    assert read(write(tmp_path, files)).samples == BOTH


@pytest.mark.parametrize("as_parquet", [False, True])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"label": "ok", "blip_caption": "a barn"}, "a barn"),
        ({"title": "Autumn", "Caption (EN)": "a barn"}, "a barn"),
        ({"negative_prompt": "a blur", "positivePrompt": "a barn", "caption_id": "x"}, "a barn"),
        ({"text": "a.txt", "description": "a barn"}, "a barn"),
        ({"text": "[1, 2, 3, 4]", "label": "barn"}, "a photo of a barn"),
        (
            {"label": "barn", "author": "the man with a van", "city": "New York"},
            "a photo of a barn",
        ),
        ({"caption": "1984"}, "1984"),
        ({"prompt": f"a barn\nNegative prompt: ugly\n{SETTINGS}"}, "a barn"),
    ],
)
def test_the_column_of_captions_is_found(tmp_path, row, expected, as_parquet):
    files = FLAT | {"c.jsonl": jsonl([{"image": "a.png"} | row])}
    write(tmp_path, {"a.parquet": parquet([{"image": png(0)} | row])} if as_parquet else files)
    assert read(tmp_path).captions == [expected]


@pytest.mark.parametrize(
    ("row", "candidates"),
    [
        ({"label": "ok", "blurb": "a barn"}, "label, or from blurb"),
        ({"short_caption": "barn", "long_caption": "a barn"}, "short_caption or long_caption"),
    ],
)
def test_a_choice_of_columns_stops_and_names_them(tmp_path, row, candidates):
    write(tmp_path, FLAT | {"c.jsonl": jsonl([{"image": "a.png"} | row])})
    with pytest.raises(UserError, match=rf"c\.jsonl:1: .*{candidates}.*data\.caption_column"):
        read(tmp_path)
    assert read(tmp_path, caption_column=[*row][-1]).captions == ["a barn"]


@pytest.mark.parametrize(
    "files",
    [
        {"images/a.png": png(0), "labels/a.txt": BOX},
        {"a.png": png(0), "a.txt": BOX * 2},
        {"a.png": png(0), "a.txt": "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12"},
        {"a.png": png(0), "a.txt": "3"},
        {"a.png": png(0), "a.txt": "a.png"},
        {"a.png": png(0), "a.txt": ""},
        {"images/train/a.png": png(0), "images/val/b.png": png(1), "labels/train/a.txt": BOX},
        {"train/images/a.png": png(0), "valid/images/b.png": png(1)},
        {"images/a.png": png(0)},
    ],
    ids=max,
)
def test_a_dataset_without_captions_or_classes_stops(tmp_path, files):
    with pytest.raises(UserError, match=r"no captions and no class folders.*data\.trigger"):
        read(write(tmp_path, files))
    assert set(read(tmp_path, trigger="sks").captions) == {"sks"}
    assert set(read(tmp_path, caption_template="a street").captions) == {"a street"}


@pytest.mark.parametrize(
    ("files", "labels"),
    [
        (["barn/images/a.png", "lake/images/b.png"], ["barn", "lake"]),
        (["styles/photo/a.png", "styles/sketch/b.png"], ["photo", "sketch"]),
    ],
)
def test_a_label_is_the_innermost_folder_that_says_something(tmp_path, files, labels):
    write(tmp_path, dict(zip(files, FLAT.values(), strict=True)) | {files[0][:-3] + "txt": BOX})
    assert read(tmp_path).captions == [f"a photo of a {each}" for each in labels]


@pytest.mark.parametrize("pack", [dict, lambda files: {"0.tar": tar_bytes(files.items())}])
@pytest.mark.parametrize(
    ("text", "captions"),
    [
        (f"a barn\r\nNegative prompt: blurry,\r\nugly\r\n{SETTINGS}", ["a barn"]),
        (f"a barn\na red door <lora:farm:0.8>\n{SETTINGS}", ["a barn a red door"]),
        (f"a barn Negative prompt: ugly {SETTINGS}", ["a barn"]),
        ("Prompt: a barn\nNegative Prompt: ugly\nSeed: 7", ["a barn"]),
        ("A barn.\n\nA door is open.", ["A barn. A door is open."]),
        ("A barn in a field.\nIts door is shut.", ["A barn in a field. Its door is shut."]),
        ("A barn in a field.\nThe sky is blue.", ["A barn in a field. The sky is blue."]),
        ("a barn in the\nlight of dusk", ["a barn in the light of dusk"]),
        ("barn, red,\nfield, dusk", ["barn, red, field, dusk"]),
        ("Subject: a barn\nSeed: sunflower", ["Subject: a barn Seed: sunflower"]),
        ("A barn:\n- red\n- old", ["A barn: - red - old"]),
        ("a barn\r\r\na red shed\r\r\n", ["a barn", "a red shed"]),
        ("a barn\n\na red shed", ["a barn", "a red shed"]),
        (
            "The old hut.\nA barn\na shed.\n\nA hut.",
            ["A barn", "A hut.", "The old hut.", "a shed."],
        ),
        ("barn, red, dusk\nA red barn at dusk.", ["A red barn at dusk.", "barn, red, dusk"]),
    ],
)
def test_what_a_caption_file_says(tmp_path, pack, text, captions):
    assert read(write(tmp_path, pack({"a.png": png(0), "a.txt": text}))).captions == captions


def saved(number, format, **options):
    file = io.BytesIO()
    Image.fromarray(pixels(number)).save(file, format, **options)
    return file.getvalue()


def xmp(text):
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/"><r:RDF xmlns:r="rdf"><r:Description xmlns:dc='
        f'"http://purl.org/dc/elements/1.1/"><dc:description><r:Alt> <r:li>{text}</r:li></r:Alt>'
        "</dc:description></r:Description></r:RDF></x:xmpmeta>"
    ).encode()


def exif(number, **tags):
    block = Image.Exif()
    for name, value in tags.items():
        own = block.get_ifd(ExifTags.IFD.Exif) if name == "UserComment" else block
        own[ExifTags.Base[name]] = value
    return saved(number, "JPEG", exif=block.tobytes())


def chunks(number, **texts):
    info = PngImagePlugin.PngInfo()
    for name, text in texts.items():
        info.add_text(name, text)
    return saved(number, "PNG", pnginfo=info)


def iptc(number, text):
    record = b"\x1c\x02\x78" + len(text.encode()).to_bytes(2) + text.encode()
    block = b"Photoshop 3.0\x008BIM\x04\x04\0\0" + len(record).to_bytes(4) + record
    jpeg = saved(number, "JPEG")
    return jpeg[:2] + b"\xff\xed" + (len(block) + 2).to_bytes(2) + block + jpeg[2:]


def graph(text):
    nodes = {"1": {"text": "ugly"}, "2": {"text": text}, "3": {"conditioning": ["2", 0]}}
    nodes["4"] = {"negative": ["1", 0], "positive": ["3", 0]}
    return json.dumps({key: {"inputs": inputs} for key, inputs in nodes.items()})


STORED = {
    "xmp in jpeg": lambda n, text: saved(n, "JPEG", xmp=xmp(text)),
    "xmp in webp": lambda n, text: saved(n, "WEBP", xmp=xmp(text)),
    "xmp in png": lambda n, text: chunks(n, **{"XML:com.adobe.xmp": xmp(text).decode()}),
    "iptc": iptc,
    "exif": lambda n, text: exif(n, ImageDescription=text.encode()),
    "exif in tiff": lambda n, text: saved(n, "TIFF", description=text.encode()),
    "windows": lambda n, text: exif(
        n, ImageDescription="SONY DSC", XPComment=f"{text}\0".encode("utf-16-le")
    ),
    "webui in png": lambda n, text: chunks(n, parameters=f"{text}\n{SETTINGS}"),
    "webui in jpeg": lambda n, text: exif(
        n, UserComment=b"UNICODE\0" + f"{text}\n{SETTINGS}".encode("utf-16-be")
    ),
    "json": lambda n, text: chunks(n, parameters=json.dumps({"prompt": text, "seed": n})),
    "comfyui": lambda n, text: chunks(n, prompt=graph(text)),
    "midjourney": lambda n, text: chunks(n, Description=f"{text} --ar 3:2 Job ID: 0a1b-2c"),
}


@pytest.mark.parametrize("name", STORED)
def test_descriptions_inside_images_are_read(tmp_path, name):
    files = {"2025/a.jpg": STORED[name](0, "a café"), "2026/a.jpg": STORED[name](1, "a lake")}
    found = read(write(tmp_path, files))
    assert (found.captions, found.rejects) == (["a café", "a lake"], [])
    assert read(tmp_path, caption_template="in {label}").captions == ["in 2025", "in 2026"]
    assert read(write(tmp_path, {"2025/a.txt": "mine"})).captions == ["mine"]


def test_an_xmp_file_wins_over_what_is_inside(tmp_path):
    files = {"a.png": chunks(0, Description="old"), "a.xmp": xmp("a barn")}
    files |= {"b.png": png(1), "b.png.xmp": xmp("a lake")}
    assert read(write(tmp_path, files)).samples == BOTH


@pytest.mark.parametrize(
    "texts",
    [
        ("OLYMPUS DIGITAL CAMERA         ", "SONY DSC"),
        ("DCIM\\100GOPRO\\GOPR0041.JPG", "IMG_0042"),
        ("Created with GIMP", "   "),
        ("Acme Z9", "default"),
        ("Shot on a phone", "Shot on a phone"),
    ],
)
def test_a_cameras_boilerplate_is_no_caption(tmp_path, texts):
    images = [
        exif(n, ImageDescription=text, Make="Acme", Model="Z9") for n, text in enumerate(texts)
    ]
    assert read(write(tmp_path, dict(zip(CLASSES, images, strict=True)))).captions == LABELS


def test_a_stray_description_leaves_classes_alone_and_is_reported(tmp_path):
    write(tmp_path, CLASSES | {"lake/c.png": chunks(2, Description="a stock photo")})
    found = read(tmp_path)
    assert set(found.captions) == set(LABELS)
    assert "lake/c.png), which data.format=descriptions" in found.passed_over
    assert read(tmp_path, trigger="sks").captions == ["sks", "sks", "sks, a stock photo"]


def test_google_takeout(tmp_path):
    names = {
        "a.jpg": "a.jpg.supplemental-metadata.json",
        "a(1).jpg": "a.jpg.supplemental-metadata(1).json",
        "b.jpg": "b.jpg.suppl.json",
        "b-edited.jpg": "b.jpg.suppl.json",
        "c.jpg": "c.jpg.json",
        "c(2).jpg": "c.jpg(2).json",
    }
    for number, (image, name) in enumerate(names.items()):
        entries = {"title": image, "description": f"see {name} now", "url": "https://x.invalid/1"}
        write(tmp_path / "June", {image: png(number), name: json.dumps(entries)})
    found = read(write(tmp_path, {"June/metadata.json": '{"title": "June", "description": ""}'}))
    expected = {pixels(n).tobytes(): [f"see {name} now"] for n, name in enumerate(names.values())}
    assert (found.samples, found.rejects) == (expected, [])


def task(path, text, field="caption"):
    def annotation(text, **more):
        box = {"from_name": field, "value": {"x": 1, "text": ["a door"]}}
        return {"result": [box, {"from_name": field, "value": {"text": [text]}}], **more}

    annotations = [annotation("wrong", was_cancelled=True), annotation(text)]
    return {"id": 1, "data": {"captioning": path}, "annotations": annotations}


FRAME = pd.DataFrame({"file_name": ["my pics/a.png", "my pics/b.png"], "text": [*TEXTS.values()]})
SERVED = ["/data/local-files/?d=home/me/my%20pics/a.png", "/data/upload/3/0a1b2c3d-b.png"]
EXPORTS = {
    "tasks.json": json.dumps([task(SERVED[0], "a barn"), task(SERVED[1], "a lake", "answer")]),
    "min.json": FRAME.assign(file_name=SERVED).to_json(orient="records"),
    "studio.csv": FRAME.assign(file_name=SERVED).to_csv(),
    "by-name.json": FRAME.set_index("file_name").to_json(),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    **{
        f"{each}.json": FRAME.to_json(orient=each)
        for each in ("columns", "index", "split", "table")
    },
}


@pytest.mark.parametrize("name", EXPORTS)
def test_exports_of_label_studio_and_pandas(tmp_path, name):
    images = {f"my pics/{each}": data for each, data in FLAT.items()}
    found = read(write(tmp_path, images | {name: EXPORTS[name]}))
    assert (found.samples, found.rejects) == (BOTH, [])
