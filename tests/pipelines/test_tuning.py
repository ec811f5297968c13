"""The recipe `lora` on each family, from a folder of images to the exported adapter."""

import base64
import io
import json
import re
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from benchmarks.published.pipelines import library_draws, open_pipeline
from flows.comparison import comparison
from infra.errors import UserError
from infra.storage.manifest import Manifest
from models.errors import ModelError
from models.generators.diffusers.text import PromptEncoder
from tasks import load_bundle
from tasks.artifacts.stored_models import find_model
from tasks.data.shards import ShardSet, read_index
from tasks.inference.playground.handlers import Question, answer
from tasks.inference.playground.model_cache import OpenModel
from tasks.inference.publishing.export import export_model
from tasks.stages.train_dalle.objective import DalleObjective
from tests.flows.support import ran
from tests.frames import LANDSCAPE, PORTRAIT, write_frames
from tests.in_process import InProcess
from tests.interruptions import Lost, lose_at
from tests.support import tessera_json_here

pytestmark = pytest.mark.slow

PROMPT = "a red circle"
SETTINGS = {"width": 80, "height": 48, "steps": 3, "guidance": 3}
ADAPTER = "pytorch_lora_weights.safetensors"
BRIEF = [
    *("data.image_size=64", "data.eval_fraction=0.4", "dalle.lora.checkpoints=1"),
    "dalle.lora={rank: 4, alpha: 8}",
    *("dalle.train={steps: 16, lr: 1.0e-2, warmup_steps: 0, checkpoint_every: 5}",),
    *("sampling.steps=2", "evaluate={num_prompts: 1, samples_per_prompt: 1, task_samples: 2}"),
    "promote={allow_junk: true, min_caption_gain: null, min_samples: 4}",
]
# The layers that ComfyUI's `model_lora_keys_unet` has a name for, among those that are adapted.
COMFYUI_KEYS = {
    "klein": r"transformer\.(transformer_blocks\.\d+\.attn\.to_(q|k|v|out\.0)"
    r"|single_transformer_blocks\.\d+\.attn\.to_(qkv_mlp_proj|out))\.lora_[AB]\.weight",
    "z_image": r"transformer\.(layers|noise_refiner|context_refiner)\.\d+\.attention"
    r"\.to_(q|k|v|out\.0)\.lora_[AB]\.weight",
    "qwen_image": r"transformer\.transformer_blocks\.\d+\.attn\.to_(q|k|v|out\.0)"
    r"\.lora_[AB]\.weight",
    "sdxl": r"lora_unet_((down|up)_blocks_\d+|mid_block)_attentions_\d+_transformer_blocks_\d+"
    r"_attn[12]_to_(q|k|v|out_0)\.(lora_(down|up)\.weight|alpha)",
}


def nightly(folder, *changes):
    return [*BRIEF, "dalle.init=champion", f"dalle.retrain.start=hf:{folder}", *changes]


@pytest.fixture(scope="module")
def tuned(family, folder, tmp_path_factory):
    """The first night of a family, and its export."""
    scratch = tmp_path_factory.mktemp(f"tuned-{family}")
    data = write_frames(scratch / "data", [LANDSCAPE] * 20 + [PORTRAIT] * 10)
    name = f"lora-{family}"
    with pytest.MonkeyPatch.context() as patch:
        result = InProcess(patch).run("lora", data, name, nightly(folder))
    export_model(result["model"], scratch / "export")
    bundle = load_bundle(result["model"], "cpu")
    return SimpleNamespace(
        result=result, name=name, data=data, export=scratch / "export", bundle=bundle
    )


def drawn(bundle, **changes):
    return np.asarray(bundle.generate(PROMPT, **SETTINGS | changes)[0], int)


def by_the_library(folder, adapter=None, strength=1):
    pipeline = open_pipeline(folder)
    if adapter:
        pipeline.load_lora_weights(adapter, weight_name=ADAPTER, adapter_name="tuned")
        pipeline.set_adapters("tuned", strength)
    return library_draws(pipeline, PROMPT, seed=0, **SETTINGS)


def adapters(result):
    files = Manifest.load(result["stages"]["train_dalle"]["uri"]).files
    return files["transformer-lora-00000.safetensors"].sha256


def test_it_beats_its_base_and_stores_only_the_adapter(tuned, family):
    evaluation = Manifest.load(tuned.result["stages"]["evaluate"]["uri"])
    assert evaluation.metrics["image_loss"] < 0.98 * evaluation.metrics["base_image_loss"]
    assert "base.png" in evaluation.files
    assert tuned.result["promoted"]
    stored = find_model(tuned.result["model"])
    weights = [name for name in stored.files if name.endswith(".safetensors")]
    assert weights == ["transformer-lora-00000.safetensors"]
    assert stored.spec.config.type == family
    guidance = {"klein": 4, "sdxl": 5, "z_image": 6, "qwen_image": 4}[family]
    assert (stored.sampling["guidance"], stored.sampling["steps"]) == (guidance, 2)
    assert tuned.bundle.sizes[0] == ((88, 48) if family == "sdxl" else (80, 48))


def test_the_library_draws_our_image_with_the_exported_file(tuned, folder):
    base = by_the_library(folder)
    ours = drawn(tuned.bundle)
    assert np.abs(ours - base).mean() > 2
    assert np.abs(ours - by_the_library(folder, tuned.export)).max() <= 1
    halved = by_the_library(folder, tuned.export, 0.5)
    assert np.abs(drawn(tuned.bundle, adapter_strength=0.5) - halved).max() <= 1
    assert np.abs(drawn(tuned.bundle, adapter_strength=0) - base).max() <= 1
    assert np.array_equal(drawn(tuned.bundle), ours)


def test_comfyui_has_a_name_for_every_key_and_the_card_runs(tuned, family, folder, monkeypatch):
    tensors = load_file(tuned.export / ADAPTER)
    assert all(re.fullmatch(COMFYUI_KEYS[family], name) for name in tensors)
    assert {each.item() for name, each in tensors.items() if name.endswith(".alpha")} <= {4}
    card = (tuned.export / "README.md").read_text()
    assert 'license: "apache-2.0"' in card and "(samples.png)" in card
    assert str(folder.parent) not in card
    lines = re.search(r"```python\n(import torch.*?)```", card, re.DOTALL)[1]
    lines = lines.replace(f'"{folder.name}"', f'"{folder}"').replace('.to("cuda")', "")
    monkeypatch.chdir(tuned.export)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=FutureWarning, message=".*dtype")
        exec(lines.replace("bfloat16", "float32"), found := {})
    assert found["image"].size == tuned.bundle.sizes[0]


def test_a_merged_pipeline_draws_the_same(tuned, tmp_path):
    export_model(tuned.result["model"], tmp_path, merge=True)
    assert not [each for each in tmp_path.rglob("*.json") if "name_or_path" in each.read_text()]
    assert np.abs(by_the_library(tmp_path) - drawn(tuned.bundle)).max() <= 1
    assert np.abs(drawn(load_bundle(f"hf:{tmp_path}", "cpu")) - drawn(tuned.bundle)).max() <= 1


def test_a_killed_run_resumes_to_identical_adapters(
    tuned, folder, in_process, monkeypatch, tmp_path
):
    asked = lose_at(monkeypatch, DalleObjective, 12)
    changes = [*BRIEF, f"dalle.init=hf:{folder}", f"storage={tmp_path}"]
    with pytest.raises(Lost):
        in_process.run("lora", tuned.data, "killed", changes, "train_dalle")
    resumed = in_process.run("lora", tuned.data, "killed", changes, "train_dalle")
    assert asked.count(0) == 1
    assert adapters(resumed) == adapters(tuned.result)


def test_a_second_night_encodes_what_is_new_and_trains_on(
    tuned, folder, in_process, monkeypatch, tmp_path
):
    assert ran(in_process.run("lora", tuned.data, tuned.name, nightly(folder))) == []
    data = tuned.data
    write_frames(data, [LANDSCAPE] * 3, first=100)
    (data / "100.txt").write_text("a new caption")
    read = []
    real = PromptEncoder.states
    monkeypatch.setattr(PromptEncoder, "states", lambda s, text: read.append(text) or real(s, text))
    changes = nightly(folder, "dalle.retrain={length: 0.5, lr: 0.5}", "evaluate.prompts=[a fox]")
    try:
        night = in_process.run("lora", data, tuned.name, changes)
    finally:
        for path in data.glob("10?.*"):
            path.unlink()
    # No job that holds the denoiser has had to load the text encoder.
    assert sorted(read) == ["a fox", "a new caption"]
    assert Manifest.load(night["stages"]["encode"]["uri"]).metrics["encoded"] == 3
    assert night["stages"]["train_dalle"]["metrics"]["steps"] == 8
    assert f"that of {tuned.result['model']} is" in night["reason"]
    metrics = night["stages"]["evaluate"]["metrics"]
    ours, champions = map(float, re.findall(r"is (\d+\.\d+)", night["reason"])[:2])
    assert ours < champions and "noise levels" in night["reason"]
    assert metrics["image_loss"] < metrics["base_image_loss"]


def test_another_trainers_file_draws_as_in_the_library(tuned, family, folder, tmp_path):
    """It has another prefix or an alpha, a layer that we do not adapt, and ranks that differ."""
    tensors = load_file(tuned.export / ADAPTER)
    if family == "sdxl":
        stem = "lora_unet_down_blocks_0_resnets_0_conv1"
        extra = {"lora_down.weight": (2, 16, 3, 3), "lora_up.weight": (16, 2, 1, 1), "alpha": ()}
    else:
        stem = {
            "klein": "transformer.transformer_blocks.0.attn.add_q_proj",
            "z_image": "transformer.layers.0.feed_forward.w1",
            "qwen_image": "transformer.transformer_blocks.1.attn.to_add_out",
        }[family]
        extra = {"lora_A.weight": (2, 64), "lora_B.weight": (170 if "w1" in stem else 64, 2)}
    tensors |= {f"{stem}.{name}": torch.rand(shape) / 3 for name, shape in extra.items()}
    if family == "sdxl":
        tensors |= {name: each / 2 for name, each in tensors.items() if name.endswith(".alpha")}
    elif family != "klein":
        tensors = {
            "diffusion_model." + k.removeprefix("transformer."): v for k, v in tensors.items()
        }
    save_file({name: each.half() for name, each in tensors.items()}, tmp_path / ADAPTER)

    model = f"hf:{folder}+{tmp_path / ADAPTER}"
    theirs = by_the_library(folder, tmp_path)
    assert np.abs(drawn(load_bundle(model, "cpu")) - theirs).max() <= 1
    assert np.abs(by_the_library(folder) - theirs).mean() > 1
    with pytest.MonkeyPatch.context() as patch:
        changes = [*BRIEF, f"dalle.init={model}", "dalle.train.steps=2", "dalle.train.lr=1e-6"]
        trained = InProcess(patch).run("lora", tuned.data, "imported", changes, "train_dalle")
    on = load_bundle(trained["stages"]["train_dalle"]["uri"], "cpu")
    assert np.abs(drawn(on) - theirs).mean() < 0.5


@pytest.mark.parametrize("family", ["klein"], indirect=True, scope="session")
class TestKlein:
    """What no family does in its own way."""

    def test_ours_theirs_and_the_base_are_compared(self, tuned, folder, in_process, tmp_path):
        theirs = f"hf:{folder}+{tuned.export / ADAPTER}"
        models = [tuned.result["model"], theirs, f"hf:{folder}"]
        changes = ["sampling.steps=2", "evaluate={num_prompts: 1, samples_per_prompt: 1}"]
        found = comparison(models, overrides=changes, out=str(tmp_path))
        ours, imported, base = (each["metrics"]["image_loss"] for each in found["models"])
        assert ours == pytest.approx(imported, rel=1e-5) and ours < base
        *tied, _ = (each["label"] for each in found["models"])
        assert found["best"] in tied
        assert found["findings"][1:] == [f"{min({*tied} - {found['best']})} is within noise."]

    def test_the_command_a_batch_the_playground_and_a_server_draw_it(
        self, tuned, in_process, tmp_path
    ):
        import mlflow.pyfunc

        from flows.batch import batch

        model = tuned.result["model"]
        settings = SETTINGS | {"adapter_strength": 0.5}
        wanted = drawn(tuned.bundle, **settings)
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        result = tessera_json_here("generate", model, PROMPT, *flags, "--out", tmp_path)
        assert np.array_equal(Image.open(tmp_path / result["images"][0]["file"]), wanted)

        answers = Path(batch(model, PROMPT, str(tmp_path), **settings)["uri"])
        listed = json.loads((answers / "manifest.jsonl").read_text())
        assert np.array_equal(Image.open(answers / listed["file"]), wanted)

        question = Question(model=model, prompt=PROMPT, **settings)
        (tile,) = answer("draw", OpenModel(model, "cpu"), question).tiles
        served = mlflow.pyfunc.load_model(str(tuned.export))
        (reply,) = served.predict(pd.DataFrame({"prompt": [PROMPT]}), settings | {"guidance": 3.0})[
            "image"
        ]
        for text in (tile.url.partition(",")[2], reply):
            assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(text))), wanted)

    @pytest.mark.parametrize("format", ["fp8", "nf4"])
    def test_it_learns_on_a_quantized_base(self, tuned, folder, in_process, format, caplog):
        changes = [*BRIEF, f"dalle.init=hf:{folder}", f"dalle.train.frozen_weights={format}"]
        with caplog.at_level("INFO"):
            result = in_process.run("lora", tuned.data, "quantized", changes, "evaluate")
        assert caplog.text.count(f"Frozen weights are held in {format}") == 2
        metrics, whole = (each["stages"]["evaluate"]["metrics"] for each in (result, tuned.result))
        assert metrics["image_loss"] < metrics["base_image_loss"] != whole["base_image_loss"]
        assert metrics["image_loss"] == pytest.approx(whole["image_loss"], rel=0.03)
        sizes = (each["stages"]["train_dalle"]["metrics"] for each in (result, tuned.result))
        assert len({each["parameters"] for each in sizes}) == 1

    def test_a_file_that_does_not_fit_is_refused(self, tuned, folder, folder_of, tmp_path):
        tensors = load_file(tuned.export / ADAPTER)
        deeper = {
            name.replace(".0.attn", ".7.attn"): each.clone() for name, each in tensors.items()
        }
        files = {
            "adapts the text encoder too": tensors | {"lora_te1_a.alpha": torch.ones(())},
            "not a plain LoRA": tensors | {"transformer.a.dora_scale": torch.ones(())},
            "Name the base that it was trained on|is no adapter": tensors | deeper,
        }
        for message, content in files.items():
            save_file(content, tmp_path / ADAPTER)
            with pytest.raises(ModelError, match=message):
                find_model(f"hf:{folder}+{tmp_path / ADAPTER}")
        with pytest.raises(ModelError, match=r"Name the base that it was|is no adapter"):
            find_model(f"hf:{folder_of('z_image')}+{tuned.export / ADAPTER}")
        with pytest.raises(UserError, match="needs its base"):
            find_model(str(tuned.export / ADAPTER))

    def test_the_autoencoder_is_assessed_again_only_if_its_images_go(
        self, folder, in_process, tmp_path
    ):
        def assessment():
            changes = [*BRIEF, f"dalle.init=hf:{folder}"]
            stages = in_process.run("lora", tmp_path, "grows", changes, "train_vae")["stages"]
            shards = ShardSet.open(stages["shard"]["uri"]).shards("eval")
            rows = (row for each in shards for row in read_index(each.index).to_pylist())
            return stages["train_vae"]["uri"], {row["id"]: row["origin"] for row in rows}

        write_frames(tmp_path, [LANDSCAPE] * 24, first=200)
        first, held_out = assessment()
        write_frames(tmp_path, [LANDSCAPE] * 3, first=300)
        again, more = assessment()
        assert again == first and held_out.keys() < more.keys()
        (tmp_path / held_out[max(held_out)]).unlink()
        assert assessment()[0] != first

    def test_a_cache_that_would_fill_the_disk_stops_the_run(
        self, tuned, folder, in_process, monkeypatch, tmp_path
    ):
        # There is room for the latents, and not for the captions.
        usage = shutil.disk_usage(tmp_path)._replace(free=300_000)
        monkeypatch.setattr(
            "infra.storage.room.shutil", SimpleNamespace(disk_usage=lambda _: usage)
        )
        changes = [*BRIEF, f"dalle.init=hf:{folder}", f"storage={tmp_path}"]
        with pytest.raises(UserError, match=r"The states of 4 captions would take .* free"):
            in_process.run("lora", tuned.data, "full", changes)
        assert not list(tmp_path.glob("text*/*"))
