"""A PNG is enough to draw its image again, tells no more than that needs, and commands nothing."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from flows.batch import batch
from infra import storage
from infra.errors import UserError
from tasks import load_bundle
from tasks.inference.origins import arrays_in, origin_of, png_with, public_name
from tasks.inference.repeating import Repeater, SavedImage
from tests.generation.conftest import IMAGE
from tests.models import tiny
from tests.models.test_bundle import FSQ, bundle_of, create
from tests.pipelines.conftest import folder_of  # noqa: F401
from tests.published.conftest import janus  # noqa: F401
from tests.support import tessera_here, tessera_json_here

PROMPT = "a red circle"


@pytest.fixture
def given(model, tmp_path):
    """An oblong photograph and a mask of its top, in a folder and under names that are private."""
    folder = tmp_path / "private"
    folder.mkdir()
    noise = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
    Image.fromarray(noise).resize((96, 64)).save(folder / "secret.png")
    mask = Image.new("L", (96, 64))
    mask.paste(255, (0, 0, 96, 32))
    mask.save(folder / "secret-mask.png")
    return folder / "secret.png", folder / "secret-mask.png"


def last_drawn(out, *arguments):
    row = tessera_json_here(*arguments, "--out", out)["images"][-1]
    return out / row["file"], row


def assert_repeats(model, file, given):
    assert not any(word in file.read_bytes() for word in (b"secret", b"private", b"pytest"))
    shutil.rmtree(given[0].parent)
    again, row = last_drawn(file.parent / "again", "repeat", model, file)
    assert row["max_difference"] == 0
    assert np.array_equal(Image.open(again), Image.open(file))
    unranked = {k: v for k, v in origin_of(file).items() if k != "score"}
    assert origin_of(again) == unranked


@pytest.mark.parametrize(
    "arguments",
    [
        "generate PROMPT --guidance=2.5 --temperature=0.7 --top-k=9 --negative-prompt=blue",
        "generate PROMPT --best-of=5",
        "generate PROMPT --edges IMAGE",
        "generate PROMPT --image IMAGE --mask MASK",
        "upscale IMAGE --prompt PROMPT",
        "upscale IMAGE --mode low-level",
    ],
)
def test_every_task_repeats_once_its_inputs_are_gone(model, given, tmp_path, arguments):
    words = {"PROMPT": PROMPT, "IMAGE": given[0], "MASK": given[1]}
    command, *rest = (words.get(each, each) for each in arguments.split())
    file, row = last_drawn(tmp_path / "out", command, model, *rest, "-n3", "--seed=7")
    origin = origin_of(file)
    assert {"guidance", "temperature", "top_k", "top_p", "width", "height"} < origin.keys()
    assert (origin["task"], origin["seed"], row["model"]) == (command, 7, model)
    assert all(row[name] == value for name, value in origin.items() if name != "model")
    assert all(str(words[each]) in json.dumps(row) for each in words if each in arguments)
    assert_repeats(model, file, given)


@pytest.mark.parametrize("options", [["--strength=0.5"], ["--mask"]])
def test_a_pipeline_repeats_at_another_size_and_from_a_copy(folder_of, given, tmp_path, options):  # noqa: F811
    options = [*options, given[1]] if "--mask" in options else options
    options += ["--image", given[0], "--width=96", "--height=64", "--steps=2", "--seed=3"]
    base = folder_of("klein")
    file, _ = last_drawn(tmp_path / "out", "generate", f"hf:{base}", PROMPT, *options)
    assert_repeats(f"hf:{shutil.copytree(base, tmp_path / 'moved' / base.name)}", file, given)


def test_each_image_of_a_batch_repeats_whatever_its_rounding(folder_of, tmp_path):  # noqa: F811
    base = f"hf:{folder_of('klein')}"
    options = ["-n4", "--width=64", "--height=64", "--steps=4", "--out", tmp_path]
    rows = tessera_json_here("generate", base, PROMPT, *options)["images"]
    files = [tmp_path / row["file"] for row in rows]
    again = tessera_json_here("repeat", base, *files, "--out", tmp_path)["images"]
    assert [(row["index"], row["max_difference"]) for row in again] == [(i, 0) for i in range(4)]


def test_the_batch_flows_images_repeat(model, given, in_process, tmp_path):
    result = batch(model, PROMPT, str(tmp_path), n=2, edges=str(given[0]), temperature=0.5)
    row = json.loads(Path(result["uri"], "manifest.jsonl").read_text().splitlines()[-1])
    assert (row["edges"], row["temperature"], row["index"]) == (str(given[0]), 0.5, 1)
    assert_repeats(model, Path(result["uri"], row["file"]), given)


def test_what_was_painted_out_is_not_in_the_file(model, given, tmp_path):
    options = ["--image", given[0], "--mask", given[1]]
    file, _ = last_drawn(tmp_path, "generate", model, PROMPT, *options)
    arrays = arrays_in(Image.open(file))
    assert arrays.keys() == {"image", "mask"}
    hidden, kept = np.split(arrays["image"], 2)
    assert kept.any() and not hidden.any()


@pytest.mark.parametrize(
    ("uri", "name"),
    [
        ("models:/shapes/3", "models:/shapes/3"),
        ("hf:org/base@1a2b", "hf:org/base@1a2b"),
        ("hf:org/base@1a2b+/home/ann/cat.safetensors", "hf:org/base@1a2b+cat.safetensors"),
        ("hf:/home/ann/base+/home/ann/cat.safetensors", "cat.safetensors"),
        ("s3://anns-bucket/run/step-00000100", "step-00000100"),
        ("https://example.com/birds/?signature=half/secret", "birds"),
    ],
)
def test_a_png_does_not_say_where_its_model_is_kept(uri, name):
    assert public_name(uri) == name


@pytest.fixture(scope="module")
def edited(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("edited")
    Image.new("L", Image.open(io.BytesIO(storage.read_bytes(IMAGE))).size, 255).save(
        folder / "mask.png"
    )
    options = ["--image", IMAGE, "--mask", folder / "mask.png"]
    return last_drawn(folder, "generate", model, PROMPT, *options)[0]


@pytest.mark.parametrize(
    ("fields", "arrays", "message"),
    [
        ({"model_digest": "0", "model": "hf:some/other"}, {}, 'says that "hf:some/other" did'),
        ({"task": "rank"}, {}, "does not record all of its settings"),
        ({"seed": "7"}, {}, "its seed is missing or damaged"),
        ({"index": -1}, {}, "its index is missing or damaged"),
        ({"prompt": None}, {}, "its prompt is missing or damaged"),
        ({"width": 10**9}, {}, "cannot draw"),
        ({"temperature": -1}, {}, "temperature must be"),
        ({"model": 3}, {}, "does not say which model"),
        ({}, {"mask": None}, "has lost its record"),
        ({}, {"mask": np.ones((3, 3), bool)}, "does not fit the model"),
        ({}, {"image": np.full((8, 8), 10**9)}, "does not fit the model"),
    ],
)
def test_a_damaged_record_is_refused(model, edited, tmp_path, fields, arrays, message):
    image = Image.open(edited)
    arrays = {k: v for k, v in (arrays_in(image) | arrays).items() if v is not None}
    (file := tmp_path / "a.png").write_bytes(png_with(image, origin_of(edited) | fields, arrays))
    with pytest.raises(UserError, match=message):
        Repeater(model)(SavedImage.read(str(file)))


def test_no_path_in_a_png_is_opened(model, edited, tmp_path):
    image = Image.open(edited)
    paths = dict.fromkeys(["model", "image", "mask", "edges"], str(tmp_path / "missing"))
    fields = origin_of(edited) | paths | {"n": 10**5, "best_of": 10**5}
    (file := tmp_path / "a.png").write_bytes(png_with(image, fields, arrays_in(image)))
    assert last_drawn(tmp_path, "repeat", model, file)[1]["max_difference"] == 0
    assert "Name the model first" in tessera_here("repeat", file, status=2).stderr
    assert "outputs" not in tessera_json_here("models", "lineage", file)


@pytest.mark.parametrize("family", ["transformer", "flow", "janus", "klein"])
def test_progress_rises_to_one_and_cancelling_spoils_nothing(model, request, family):
    settings = {"n": 3, "batch_size": 2}
    if family == "transformer":
        bundle = load_bundle(model)
    elif family == "flow":
        bundle = bundle_of(tiny.randomised(create(tiny.spec(FSQ, "flow", stages=((1, 8),)))))
        settings["steps"] = 6
    elif family == "janus":
        bundle = load_bundle(f"hf:{request.getfixturevalue('janus')}")
    else:
        bundle = load_bundle(f"hf:{request.getfixturevalue('folder_of')(family)}")
        settings |= {"steps": 6, "width": 32, "height": 32}
    shares = []
    with bundle.watch(shares.append):
        watched = bundle.generate(PROMPT, **settings)
    assert (shares[0], shares[-1]) == (0, 1)
    assert np.diff(shares).min() >= 0 and np.diff(shares).max() < 0.15

    def cancel(share):
        shares.append(share)
        if share > 0.1:
            raise InterruptedError

    with pytest.raises(InterruptedError), bundle.watch(cancel):
        bundle.generate(PROMPT, **settings)
    assert shares[-1] < 0.3
    assert np.array_equal(bundle.generate(PROMPT, **settings), watched)


def test_progress_goes_through_all_the_windows_of_an_upscale(model):
    bundle = load_bundle(model)
    shares = []
    with bundle.watch(shares.append):
        bundle.upscale(storage.read_bytes(IMAGE))
    assert shares == sorted(shares)
    assert shares[len(shares) // 2] == pytest.approx(0.5, abs=0.05)
