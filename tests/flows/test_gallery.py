import json

import pytest
from PIL import Image

from tasks.gallery import Gallery
from tasks.prompts import read_prompts


def test_pictures_stay_in_the_folder_and_never_replace_earlier_ones(tmp_path):
    prompts = ["../../up", "/etc/x", "", "猫" * 500, "a\nb\0", "sheet"]
    for shade in (0, 255):
        gallery = Gallery(tmp_path / "out", "a model")
        for prompt in prompts:
            gallery.add(prompt, [Image.new("L", (4, 4), shade)], seed=3)
        gallery.write_sheet()
    rows = [json.loads(line) for line in (tmp_path / "out/manifest.jsonl").read_text().splitlines()]
    assert [row["prompt"] for row in rows] == prompts * 2
    images = [Image.open(tmp_path / "out" / row["file"]) for row in rows]
    assert [image.getpixel((0, 0)) for image in images] == [0] * 6 + [255] * 6
    assert json.loads(images[0].info["tessera"])["model"] == "a model"
    assert {path.parent for path in tmp_path.rglob("*.png")} == {tmp_path / "out"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_prompt_files_as_people_save_them(tmp_path, encoding):
    (tmp_path / "p.txt").write_bytes("un café\r\n\r\n a dog \r\n".encode(encoding))
    assert read_prompts(str(tmp_path / "p.txt")) == ["un café", "a dog"]
