"""A version takes over the base of the one before, and still draws what a fresh load does."""

import numpy as np
import openai
import pytest

from benchmarks.published import stand_ins
from benchmarks.published.pipelines import random_pipeline
from models.io.published import HubRef
from models.io.quantizing import quantize
from models.io.weights import PublishedFiles, StoredTensors
from tasks import load_bundle
from tasks.artifacts.stored_models import find_model
from tasks.inference.origins import fields_in
from tasks.inference.serving.versions import ServedModel
from tests.serving.support import opened, served, write_adapted

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def klein(tmp_path_factory):
    folder = tmp_path_factory.mktemp("klein")
    random_pipeline("klein").save_pretrained(folder)
    return f"hf:{folder}"


@pytest.fixture
def janus(tmp_path):
    model = stand_ins.random_janus(stand_ins.janus_config())
    return f"hf:{stand_ins.save_janus(model, tmp_path / 'janus')}"


@pytest.fixture
def own(bundle_folder):
    return bundle_folder()


def load(folder, previous=None):
    model = ServedModel(find_model(str(folder)), previous)
    model.load("cpu")
    return model


def draw(bundle):
    return np.stack(bundle.generate("a red circle", 2, seed=1))


def forbid_all_but_adapters(patch):
    read = StoredTensors.read

    def only_adapters(tensors, name, *rest):
        assert ".lora_" in name
        return read(tensors, name, *rest)

    patch.setattr(StoredTensors, "read", only_adapters)
    patch.setattr(PublishedFiles, "read", lambda _, name, *rest: pytest.fail(name))
    patch.setattr(HubRef, "load", lambda ref, *_: pytest.fail(ref.subfolder))
    patch.setattr(HubRef, "load_model", lambda ref, **_: pytest.fail(ref.subfolder))


@pytest.mark.parametrize("family", ["klein", "janus", "own"])
def test_only_the_adapter_is_read(family, request, tmp_path):
    base = request.getfixturevalue(family)
    folders = [write_adapted(base, tmp_path / f"rank-{rank}", rank) for rank in (2, 4)]
    fresh = [draw(load_bundle(each, "cpu")) for each in folders]
    assert not np.array_equal(*fresh)
    old = load(folders[0])
    with pytest.MonkeyPatch.context() as patch:
        forbid_all_but_adapters(patch)
        new = load(folders[1], old)
        rolled_back = load(folders[0], new)
        assert np.array_equal(draw(new.bundle), fresh[1])
        assert np.array_equal(draw(old.bundle), fresh[0])
        assert np.array_equal(draw(rolled_back.bundle), fresh[0])


def test_a_base_stays_in_the_format_that_it_was_loaded_in(klein, tmp_path):
    folders = [write_adapted(klein, tmp_path / f"rank-{rank}", rank) for rank in (2, 4)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("models.bundle.free_bytes", lambda _: 2**40)
        patch.setattr("models.bundle.quantize_to_fit", lambda model, *_: quantize(model, "fp8"))
        old = load(folders[0])
        fresh = draw(load_bundle(folders[1], "cpu"))
    new = load(folders[1], old)
    assert np.array_equal(draw(new.bundle), fresh)
    codes = [
        {n: t.data_ptr() for n, t in each.bundle.generator.named_buffers() if "fp8_codes" in n}
        for each in (old, new)
    ]
    assert codes[0] and codes[0] == codes[1]


def test_another_base_is_not_taken_for_the_same(bundle_folder, tmp_path):
    folders = [write_adapted(bundle_folder(seed=s), tmp_path / f"on-{s}", 2) for s in (0, 1)]
    new = load(folders[1], load(folders[0]))
    assert np.array_equal(draw(new.bundle), draw(load_bundle(folders[1], "cpu")))


def test_a_published_model_is_served(janus):
    with served(janus) as server:
        assert np.array_equal(
            server.draw("a red circle", 2, seed=1), draw(load_bundle(janus, "cpu"))
        )


def test_a_pipeline_is_served_at_any_size_within_the_bound(klein, tmp_path):
    folder = write_adapted(klein, tmp_path / "tuned", 2)
    settings = {"seed": 3, "width": 80, "height": 48, "adapter_strength": 0.5}
    settings |= {"steps": 5, "extrapolate": 0.4}
    bundle = load_bundle(folder, "cpu")
    expected = np.stack(bundle.generate("a cat", **settings))
    assert not np.array_equal(bundle.generate("a cat", **settings | {"extrapolate": 0}), expected)
    with served(folder) as server:
        assert np.array_equal(server.draw("a cat", **settings), expected)
        row = {"prompt": "a cat", "seed": settings.pop("seed")}
        reply = server.post("/invocations", json={"dataframe_records": [row], "params": settings})
        image = opened(reply.json()["predictions"][0]["image"])
        assert np.array_equal([image], expected)
        assert fields_in(image, "the reply").items() >= settings.items()
        with pytest.raises(openai.BadRequestError, match="at most 4,194,304 pixels"):
            server.openai.images.generate(prompt="a cat", size="4096x4096")
        many = {"dataframe_records": [{"prompt": "a cat", "width": 2048, "height": 2048}] * 65}
        assert "pixels in all" in server.post("/invocations", json=many).json()["message"]
