"""A frozen text encoder, from the stage that stores its states to the served model."""

import json

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import torch
import transformers

from infra.errors import UserError
from infra.storage.manifest import Manifest
from models.text import anchors, frozen
from tasks import load_bundle
from tasks.artifacts.kinds import source
from tasks.artifacts.stored_models import find_model
from tasks.inference.publishing.export import export_model
from tasks.jobs import stored_text
from tasks.maintenance.garbage import collect
from tasks.stages import encode_text
from tests.published.test_finetuning import BRIEF, TINY_OWN, output

TEXTS = ["a red circle", "a photo of a green square"]
_SIZES = {"vocab_size": 512, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIZES |= {"intermediate_size": 16, "max_position_embeddings": 12}
_VISION = _SIZES | {"image_size": 8, "patch_size": 8}
CONFIGS = {
    "t5": ("T5Model", {"vocab_size": 512, "d_model": 16, "d_ff": 16, "num_layers": 1, "d_kv": 4}),
    "clip": ("CLIPModel", {"text_config": _SIZES, "vision_config": _VISION}),
    "siglip": ("SiglipModel", {"text_config": _SIZES, "vision_config": _VISION}),
    "sentence": ("BertModel", _SIZES),
}


@pytest.fixture
def encoder(janus, tmp_path):
    def save(kind):
        torch.manual_seed(0)
        cls, folder = getattr(transformers, CONFIGS[kind][0]), tmp_path / kind
        model = cls(cls.config_class(**CONFIGS[kind][1])).eval()
        model.save_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(janus)
        tokenizer.save_pretrained(folder)
        if kind == "sentence":
            (folder / "1_Pooling").mkdir()
            (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
        return folder, model, tokenizer

    return save


@pytest.mark.parametrize("kind", CONFIGS)
@torch.no_grad()
def test_states_are_the_librarys(encoder, kind):
    folder, model, tokenizer = encoder(kind)
    description = encode_text.pin_encoder(str(folder), 32)
    for text, found in zip(TEXTS, frozen.FrozenEncoder(description)(TEXTS), strict=True):
        ids = tokenizer(text, return_tensors="pt")["input_ids"]
        if kind == "siglip":
            ids = torch.nn.functional.pad(ids, (0, 12 - ids.shape[1]), value=tokenizer.pad_token_id)
            wanted = model.get_text_features(input_ids=ids).pooler_output
        elif kind == "sentence":
            wanted = model(ids).last_hidden_state.mean(1)
        else:
            wanted = (model.encoder if kind == "t5" else model.text_model)(ids).last_hidden_state[0]
        np.testing.assert_allclose(found, wanted, atol=2e-3, rtol=2e-3)
        assert len(found) <= description["shape"][0] and found.shape[1] == description["shape"][1]


@pytest.fixture
def encoded(monkeypatch):
    """Every text that an encoder is given."""
    texts, real = [], frozen.FrozenEncoder.__call__
    monkeypatch.setattr(
        frozen.FrozenEncoder, "__call__", lambda own, some: texts.extend(some) or real(own, some)
    )
    return texts


def text_stage(result):
    return source(output(result), "text")


def test_each_distinct_caption_is_encoded_once_even_across_a_kill_and_an_edit(
    in_process, images, encoder, encoded, monkeypatch
):
    changes = [*BRIEF, *TINY_OWN, f"dalle.text.encoder={encoder('t5')[0]}", "evaluate.prompts=[]"]
    monkeypatch.setattr(stored_text, "_CAPTIONS_PER_PART", 2)

    class Lost(BaseException): ...

    def lose(*_):
        raise Lost

    with monkeypatch.context() as patch, pytest.raises(Lost):
        real = stored_text._Worker.__call__
        patch.setattr(
            stored_text._Worker, "__call__", lambda *given: (lose if encoded else real)(*given)
        )
        in_process.run("smoke", images, overrides=changes)
    first = in_process.run("smoke", images, overrides=changes)
    assert len(encoded) == len(set(encoded)) == text_stage(first).metrics["captions"] > 2
    listing = images / "captions.jsonl"
    listing.write_text(listing.read_text().replace("a red circle", "something else"))
    encoded.clear()
    collect(str(images.parent / "home" / "storage"), 0, remove=True)
    second = in_process.run("smoke", images, overrides=changes, until="train_dalle")
    assert (encoded, text_stage(second).metrics["encoded"]) == (["something else"], 1)


@pytest.mark.parametrize(("recipe", "kind"), [("smoke", "clip"), ("flow", "siglip")])
def test_every_use_of_a_model_works_through_it(in_process, images, encoder, tmp_path, recipe, kind):
    folder, captions = encoder(kind)[0], recipe == "smoke"
    changes = [*BRIEF, *TINY_OWN, f"dalle.tasks.image_to_text={int(captions)}", "sampling.steps=2"]
    result = in_process.run(recipe, images, overrides=[*changes, f"dalle.text.encoder={folder}"])
    bundle = load_bundle(result["model"], "cpu")
    together = np.stack(bundle.generate(TEXTS, guidance=9))
    assert np.array_equal(together[1], bundle.generate(TEXTS[1], guidance=9)[0])
    assert not np.array_equal(*(np.stack(bundle.generate(each, 16, guidance=9)) for each in TEXTS))
    assert bundle.overflow(TEXTS[1]) == "" and bundle.overflow("red " * 30).endswith("red")
    if captions:
        assert len(bundle.caption(together)) == 2 and all(bundle.rank(TEXTS[0], together))
    export_model(result["model"], tmp_path / "out")
    served = mlflow.pyfunc.load_model(str(tmp_path / "out"))
    assert len(served.predict(pd.DataFrame({"prompt": TEXTS}))) == 2
    assert json.loads((tmp_path / "out" / "bundle.json").read_text())["format"] == 3

    child = in_process.run(recipe, images, overrides=[*changes, f"dalle.init={result['model']}"])
    ours, theirs = (find_model(each["model"]).spec for each in (child, result))
    assert ours.text_encoder == theirs.text_encoder
    assert "that neither trained on" in child["reason"]
    assert Manifest.load(text_stage(child).uri).key == text_stage(result).key


def test_a_model_that_reads_no_text_is_refused(in_process, images, janus):
    with pytest.raises(UserError, match=r"is a janus model\. Name one of type t5"):
        in_process.run("smoke", images, overrides=[f"dalle.text.encoder={janus}"])


def test_with_a_few_captions_a_combination_is_projected_and_a_paraphrase_is_the_nearest():
    states = np.random.default_rng(0).standard_normal((200, 160), np.float32)
    states[1] = states[0] + 0.5 * states[1]  # As near as "shirt" and "t-shirt".
    few, combination = anchors.Anchors(states[:4]), states[0] + states[2] - states[3]
    prompts = np.stack([states[2], combination + 0.2 * states[8], states[3] + 2 * states[9]])
    read = few.confine(prompts)
    np.testing.assert_allclose(read[[0, 2]], states[2:4], atol=1e-5)
    assert np.linalg.norm(read[1] - combination) < 0.05 * np.linalg.norm(combination)
    assert np.corrcoef(states[:2])[0, 1] > 0.85 > 0.4 > np.corrcoef(few.whiten(states[:2]))[0, 1]


def test_fine_tuning_adds_to_the_few_captions_and_keeps_the_parents_whitening():
    states = np.random.default_rng(0).standard_normal((200, 160))

    def described(encoder, captions):
        details = {"mean": [len(captions)], "anchors": anchors.encode(captions)}
        return encode_text.describe_encoder(encoder, Manifest("", "text", "", details=details))

    parent = described({"shape": [1, 160]}, states[:3])
    assert described(parent, states[:2]) == parent
    assert described(parent, states[2:5]) == parent | {"anchors": anchors.encode(states[:5])}
    assert described(parent, states) == parent | {"anchors": None}
    assert described(described({"shape": [1, 160]}, states), states[:3])["anchors"] is None
