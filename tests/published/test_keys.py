"""Keys hold the hashes of a published model's weights and configs, and nothing else of it."""

import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from huggingface_hub import constants

from infra.errors import UserError
from tasks import load_bundle
from tasks.artifacts.bundles import content_digest
from tasks.artifacts.pinning.pretrained import JOINT_CLASSES, ModelClass, pin, pin_transformers
from tasks.artifacts.stored_models import find_model
from tasks.inference.publishing.card import model_card
from tasks.precompute.config import EmbedConfig
from tasks.precompute.embeddings import EmbedPlan
from tasks.stages.encode_text import pin_encoder
from tasks.stages.train_vae.network import fetch_network
from tests.published.hub import serving, use_cache
from tests.stored.make_home import PROMPT
from tests.stored.make_published import publish, run

_ARCHIVE = Path(__file__).parents[1] / "stored" / "format-2-published-home.tar.xz"


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """Small models of every kind, and some images."""
    folder = tmp_path_factory.mktemp("published")
    shutil.unpack_archive(_ARCHIVE, folder, filter="data")
    return folder


@pytest.fixture
def hub(place, monkeypatch, tmp_path):
    monkeypatch.setenv("TESSERA_HOME", str(tmp_path / "home"))
    # The client would wait for half a minute between its tries.
    monkeypatch.setattr("huggingface_hub.utils._http.time", _without_sleep())
    monkeypatch.setattr("models.io.hub_client.time", _without_sleep())
    with serving(monkeypatch, tmp_path / "cache") as hub:
        publish(hub, place)
        yield hub


def _without_sleep():
    return SimpleNamespace(**vars(time) | {"sleep": lambda _: None})


def ran(result):
    return [name for name, stage in result["stages"].items() if stage["status"] == "ran"]


def keys(storage):
    kinds = ("curated", "vae", "tokens", "text", "dalle", "evaluation", "scores", "bundles")
    return {path.relative_to(storage) for kind in kinds for path in storage.glob(f"{kind}/*")}


def other_weights(hub, name):
    """Change the last byte but one, which belongs to a float's mantissa or exponent."""
    *_, files = hub.history[name].values()
    weights = bytearray(files["model.safetensors"])
    weights[-2] ^= 1
    hub.commit(name, {"model.safetensors": bytes(weights)})


@pytest.mark.parametrize("name", ["janus", "every-kind"])
def test_a_card_that_is_edited_or_cannot_be_fetched_changes_no_key(
    hub, in_process, place, monkeypatch, tmp_path, name
):
    first = run(in_process, place, name)
    hub.edit_cards()
    assert ran(run(in_process, place, name)) == []
    # Another machine, which has seen no commit before, comes to the same keys.
    use_cache(monkeypatch, tmp_path / "another-cache")
    hub.failing = {"README.md"}
    assert ran(run(in_process, place, name)) == []
    monkeypatch.setenv("TESSERA_HOME", str(tmp_path / "another-home"))
    second = run(in_process, place, name)
    assert keys(tmp_path / "another-home/storage") == keys(tmp_path / "home/storage")
    assert first["model"] == second["model"]
    assert "Its card could not be fetched" in model_card(find_model(second["model"]))
    hub.failing = set()
    assert "`mit`" in model_card(find_model(second["model"]))


def test_other_weights_are_another_model_and_the_old_version_keeps_its_own(hub, in_process, place):
    first = run(in_process, place, "janus")
    drawn = load_bundle(first["model"], "cpu").generate(PROMPT)
    (commit,) = hub.history["org/janus"]
    other_weights(hub, "org/janus")
    assert "train_dalle" in ran(run(in_process, place, "janus"))
    assert find_model(first["model"]).spec.base["revision"] == commit
    assert np.array_equal(load_bundle(first["model"], "cpu").generate(PROMPT), drawn)


def test_a_version_still_loads_after_the_history_is_squashed(
    hub, in_process, place, monkeypatch, tmp_path
):
    model = run(in_process, place, "janus")["model"]
    drawn = load_bundle(model, "cpu").generate(PROMPT)
    (commit,) = hub.history["org/janus"]
    hub.edit_cards()
    del hub.history["org/janus"][commit]
    use_cache(monkeypatch, tmp_path / "another-cache")
    assert np.array_equal(load_bundle(model, "cpu").generate(PROMPT), drawn)


def test_an_identity_follows_weights_and_configs_without_downloading_weights(hub):
    def identity():
        return pin_transformers("org/siglip", None, JOINT_CLASSES).identity["revision"]

    seen = [identity()]
    hub.edit_cards()
    hub.commit("org/siglip", {"onnx/model.onnx": b"", "results.json": b"{}"})
    assert identity() == seen[0]
    hub.commit("org/siglip", {"preprocessor_config.json": b"{}"})
    seen.append(identity())
    other_weights(hub, "org/siglip")
    assert len({*seen, identity()}) == 3
    assert ("org/siglip", "model.safetensors") not in hub.downloads


def test_latents_for_other_programs_keep_their_commit_through_an_edit(hub):
    (commit,) = hub.history["org/siglip"]
    for _ in range(2):
        plan = EmbedPlan.of(EmbedConfig(model="org/siglip"))
        assert plan.description["model"]["revision"] == commit
        hub.edit_cards()


def test_a_name_with_a_commit_is_not_taken_for_a_folder_of_that_name(hub, monkeypatch, tmp_path):
    (commit,) = hub.history["org/janus"]
    (tmp_path / "org" / "janus").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    ref = pin("org/janus", [""], lambda _: ModelClass("transformers", "Any"), revision=commit)
    assert (ref.name, ref.revision) == ("org/janus", commit)


def test_a_config_that_cannot_be_fetched_is_not_taken_to_be_absent(hub):
    hub.commit("org/siglip", {"1_Pooling/config.json": b'{"pooling_mode_mean_tokens": true}'})
    hub.failing = {"1_Pooling/config.json"}
    with pytest.raises(UserError, match=r"1_Pooling/config\.json of org/siglip could not be fetch"):
        pin_encoder("org/siglip", 8)


@pytest.mark.parametrize("trouble", ["503", "offline"])
def test_without_the_hub_the_cached_copy_has_the_same_key(hub, monkeypatch, trouble):
    before = content_digest(find_model("hf:org/janus").files)
    hub.edit_cards()
    find_model("hf:org/janus")
    if trouble == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.failing = {"config.json"}
    assert content_digest(find_model("hf:org/janus").files) == before


def test_the_shards_of_large_weights_are_hashed(hub, place, tmp_path):
    model = transformers.AutoModel.from_pretrained(place / "models" / "dino")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    hub.publish("org/sharded", tmp_path / "sharded")
    before = pin_transformers("org/sharded", None, {"dinov2": "AutoModel"}).identity
    index = json.loads((tmp_path / "sharded" / "model.safetensors.index.json").read_text())
    hub.commit("org/sharded", {max(index["weight_map"].values()): b"other weights"})
    assert pin_transformers("org/sharded", None, {"dinov2": "AutoModel"}).identity != before


def test_the_perceptual_network_is_its_weights_alone(hub):
    config = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    files = {"config.json": json.dumps(config).encode(), "model.safetensors": b"weights"}
    hub.commit("org/resnet", files)
    before = fetch_network("org/resnet").sha256
    hub.edit_cards()
    assert fetch_network("org/resnet").sha256 == before
    other_weights(hub, "org/resnet")
    assert fetch_network("org/resnet").sha256 != before


def test_the_licence_in_a_folders_card_changes_no_key(place, tmp_path):
    folder = shutil.copytree(place / "models" / "janus", tmp_path / "janus")
    before = content_digest(find_model(f"hf:{folder}").files)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    after = find_model(f"hf:{folder}")
    assert content_digest(after.files) == before
    assert after.spec.base["licence"] == {"license": "mit"}
