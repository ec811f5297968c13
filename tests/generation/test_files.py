"""The files that queries come from, and the folders that answers go to."""

import json

import pytest
from PIL import Image

from infra.errors import UserError
from models.request import GenerateRequest
from tasks import load_bundle
from tasks.artifacts.stored_models import find_model
from tasks.inference.gallery import Gallery
from tasks.inference.origins import Origin
from tasks.inference.predictions import Prediction
from tasks.inference.queries import Query, parse_query, read_queries


def test_images_stay_in_the_folder_and_never_replace_earlier_ones(model, tmp_path):
    origin = Origin(find_model(model), load_bundle(model), GenerateRequest())
    texts, out = (
        ["../../up", "/etc/x", "", "猫" * 500, "a\nb\0", "manifest.jsonl", ".."],
        tmp_path / "a/out",
    )
    queries = [Query(text, id=name) for text in texts for name in (None, text)]
    for shade in (0, 255):
        gallery = Gallery(out, "a model")
        for query in queries:
            gallery.add(Prediction(query, images=[Image.new("L", (4, 4), shade)]), origin)
        gallery.write_sheet()
    rows = [json.loads(line) for line in (out / "manifest.jsonl").read_text().splitlines()]
    assert [(row["prompt"], row.get("id")) for row in rows] == [(q.text, q.id) for q in queries] * 2
    images = [Image.open(out / row["file"]) for row in rows]
    assert [image.getpixel((0, 0)) for image in images] == [0] * 14 + [255] * 14
    assert [json.loads(each.info["tessera"])["prompt"] for each in images[:14:2]] == texts
    assert len(list(out.rglob("*.png"))) == len(list(tmp_path.rglob("*.png"))) == 30


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_prompt_files_as_people_save_them(tmp_path, encoding):
    (tmp_path / "p.txt").write_bytes("un café\r\n\r\n a dog \t\r\n".encode(encoding))
    assert read_queries(str(tmp_path / "p.txt"), "generate") == [Query("un café"), Query("a dog")]


@pytest.mark.parametrize(
    ("task", "line", "expected"),
    [
        ("generate", "a cat", Query("a cat")),
        ("caption", "my cat.png", Query("", ("my cat.png",))),
        ("upscale", "a cat\tmy cat.png", Query("a cat", ("my cat.png",))),
        ("upscale", "\ta.png", Query("", ("a.png",))),
        ("rank", "a cat\ta.png\tb.png", Query("a cat", ("a.png", "b.png"))),
    ],
)
def test_cogviews_lines_with_and_without_ids(task, line, expected):
    named = Query(expected.text, expected.images, "7")
    assert parse_query(line, task) == expected
    assert parse_query(f"7\t{line}", task, with_id=True) == named
    assert task == "rank" or parse_query(f"7\t{line}", task) == named


def test_a_bad_line_is_named_and_paths_may_start_from_the_file(tmp_path):
    (file := tmp_path / "q.tsv").write_text("a cat\tcat.png\n")
    assert read_queries(str(file), "upscale")[0].images == (str(tmp_path / "cat.png"),)
    file.write_text("a cat\tcat.png\n\na dog dog.png\n")
    with pytest.raises(UserError, match=r"line 3: Expected \[ID<tab>\]TEXT<tab>IMAGE"):
        read_queries(str(file), "upscale")
