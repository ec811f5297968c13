"""The recipe `subject`, from a few images without captions to the exported adapter.

The pipeline and the judges have random weights, so what they choose means nothing here.
`test_choice` holds the rule, and `benchmarks.published.subjects` what it is worth.
"""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open

from flows.checkpoint import checkpoint
from flows.comparison import comparison
from flows.config import load_config
from flows.evaluation import evaluation
from flows.planning import capacity
from flows.planning.estimate import Estimate
from flows.planning.plan import Plan
from flows.sweep import sweep
from infra.errors import UserError
from infra.storage.manifest import Manifest
from infra.tracking import registry
from models.examples import Example
from models.generators.diffusers.model import Denoiser
from tasks import load_bundle
from tasks.artifacts.stored_models import find_model
from tasks.evaluation.subject.choice import Choice
from tasks.inference.publishing.export import export_model
from tasks.maintenance.garbage import collect
from tasks.stages.train_dalle.candidates import candidates_of
from tasks.stages.train_dalle.objective import DalleObjective
from tests.flows.catalogue import card
from tests.flows.support import ran
from tests.frames import SQUARE, frame, write_frames
from tests.in_process import InProcess
from tests.interruptions import Lost, lose_at
from tests.pipelines.support import TRIGGER, brief_subject, save_judges

pytestmark = pytest.mark.slow

ADAPTERS = "transformer-lora-00000.safetensors"


@pytest.fixture(scope="module")
def brief(folder_of, tmp_path_factory):
    base = folder_of("klein")
    return brief_subject(base, save_judges(tmp_path_factory.mktemp("judges"), base))


def photos(folder, count=5, first=0):
    folder.mkdir(exist_ok=True)
    for number in range(first, first + count):
        frame(number, SQUARE).save(folder / f"{number}.png")
    return folder


def kept(result):
    return candidates_of(Manifest.load(result["stages"]["train_dalle"]["uri"]))


def hashes(candidates):
    return {step: each.files[ADAPTERS].sha256 for step, each in candidates.items()}


@pytest.fixture(scope="module")
def dog(brief, tmp_path_factory):
    """Five images, of whose three checkpoints the second is taken for the best."""
    scratch = tmp_path_factory.mktemp("rex")
    changes = [*brief, f"storage={scratch / 'storage'}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Choice, "best", 1)
        result = InProcess(patch).run("subject", photos(scratch / "data"), "rex", changes)
    return SimpleNamespace(result=result, data=scratch / "data", changes=changes, scratch=scratch)


def test_it_learns_from_every_image_and_registers_the_chosen_checkpoint(dog):
    result = dog.result
    tokens = Manifest.load(result["stages"]["encode"]["uri"])
    assert {split: sum(n) for split, n in tokens.details["shard_sizes"].items()} == {
        "train": 5,
        "eval": 0,
    }
    adapters = hashes(kept(result))
    assert list(adapters) == [4, 6, 10] and len(set(adapters.values())) == 3
    assert result["promoted"]
    assert find_model(result["model"]).files[ADAPTERS].sha256 == adapters[6]
    assert result["reason"].startswith("Step 6 of 10 is chosen")
    assert "image_loss" not in result["stages"]["evaluate"]["metrics"]
    text = card("rex", 1)
    assert "5 to train on, 0 held out" in text and "trained for 6 steps" in text
    assert "On its samples" in text and "Likeness" in text and "held-out data" not in text


def test_a_kept_checkpoint_is_what_a_run_of_that_length_gives(dog, in_process):
    changes = [*dog.changes, "dalle.train.warmup_steps=0", "dalle.lora.checkpoints=2"]
    long, short = (
        in_process.run("subject", dog.data, "rex-length", [*changes, length], "train_dalle")
        for length in ("dalle.train.steps=3", "dalle.train.steps=2")
    )
    assert hashes(kept(long))[2] == hashes(kept(short))[2] != hashes(kept(long))[3]


def test_the_card_and_the_exported_file_name_the_trigger(dog, tmp_path):
    export_model(dog.result["model"], tmp_path)
    text = (tmp_path / "README.md").read_text()
    assert f'instance_prompt: "{TRIGGER}"' in text and f"Its trigger is `{TRIGGER}`" in text
    with safe_open(tmp_path / "pytorch_lora_weights.safetensors", "pt") as file:
        assert file.metadata()["modelspec.trigger_phrase"] == TRIGGER


def test_the_report_has_the_base_first_and_a_row_for_each_checkpoint(dog):
    page = Path(dog.result["choice"]["report"]).read_text()
    rows = re.findall(r"<tr([^>]*)>\n<th>([^<\n]+)(.*?)</tr>", page, re.DOTALL)
    assert [name for _, name, _ in rows] == ["The base", "Step 4", "Step 6", "Step 10"]
    assert ["chosen" in marks for marks, _, _ in rows] == [False, False, True, False]
    assert {cells.count("<img") for *_, cells in rows} == {8}
    for words in (f"{TRIGGER} on a beach", "<th>dog on a beach", "<h3>Drift", "too few images"):
        assert words in page
    assert registry.run_file(registry.resolve(dog.result["model"]), "choose", "report.html")


def test_the_first_row_is_the_base_and_the_others_are_the_checkpoints(dog):
    folder = dog.scratch / "storage" / "probe"
    probes = [Manifest.load(str(each)) for each in folder.iterdir()]
    stored = [np.load(each.files["samples.npy"].url)[0].astype(int) for each in probes]
    bundle = load_bundle(dog.result["model"], "cpu")
    for strength in (0, 1):
        (image,) = bundle.generate(f"{TRIGGER} on a beach", adapter_strength=strength)
        assert sum(np.abs(each - image).max() <= 1 for each in stored) == 1


def test_again_does_nothing_even_after_gc(dog, in_process, monkeypatch):
    monkeypatch.setattr(Choice, "best", 1)
    collect(str(dog.scratch / "storage"), 0, remove=True)
    again = in_process.run("subject", dog.data, "rex", dog.changes)
    assert (ran(again), in_process.jobs) == ([], [])


def test_a_killed_run_keeps_the_same_checkpoints(dog, brief, in_process, monkeypatch, tmp_path):
    lose_at(monkeypatch, DalleObjective, 9)
    changes = [*brief, f"storage={tmp_path}"]
    with pytest.raises(Lost):
        in_process.run("subject", dog.data, "killed-dog", changes)
    resumed = in_process.run("subject", dog.data, "killed-dog", changes, "train_dalle")
    assert hashes(kept(resumed)) == hashes(kept(dog.result))


def test_another_checkpoint_is_registered_with_one_command(dog, in_process):
    collect(str(dog.scratch / "storage"), 0, remove=True)
    with pytest.raises(UserError, match=r"has no step 7\. It kept 4, 6, 10"):
        checkpoint("models:/rex/1", 7)
    other = checkpoint("models:/rex/1", 10)
    assert other == {"model": "models:/rex/2", "champion": "models:/rex/1"}
    assert find_model(other["model"]).files[ADAPTERS].sha256 == hashes(kept(dog.result))[10]
    assert "A person chose step 10" in card("rex", 2) and "Likeness" in card("rex", 2)
    assert checkpoint("models:/rex/2", 4, promote=True)["champion"] == "models:/rex/3"
    assert checkpoint("models:/rex/3", 6, promote=True)["champion"] == "models:/rex/1"
    assert registry.holder("rex", registry.CHAMPION).number == 1
    assert {job.kind for job in in_process.jobs} == {"evaluation"}


def test_samples_from_other_seeds_decide_against_the_champion(dog, in_process, tmp_path):
    in_process.run("subject", dog.data, "rivals", dog.changes)
    in_process.jobs.clear()
    second = in_process.run("subject", photos(tmp_path, 6), "rivals", dog.changes)
    assert re.search(
        r"so 32 samples of each decide\. Its merit is .* and that of models:/rivals/1 is",
        second["reason"],
    )
    assert second["promoted"] == second["reason"].endswith("So it is better.")
    seeds = [job.config["first_seed"] for job in in_process.jobs if job.kind == "probe"]
    assert seeds == [0] * 4 + [1000] * 3
    renamed = [*dog.changes, "data.trigger=ohwx dog", "promote.accept_data_change=true"]
    third = in_process.run("subject", tmp_path, "rivals", renamed)
    assert not third["promoted"] and "They have different triggers" in third["reason"]


def test_a_model_that_has_not_learned_is_not_the_first_champion(dog, in_process):
    changes = [*dog.changes, "promote.allow_junk=false", "dalle.train.lr=1e-12"]
    result = in_process.run("subject", dog.data, "unlearned", changes)
    assert (result["champion"], result["choice"]["length"]) == (None, "too short")
    assert "no more like your images than the base's" in result["reason"]


def test_with_images_to_spare_a_rehearsal_gives_the_loss(brief, in_process, tmp_path):
    root = tmp_path / "storage"
    data = photos(tmp_path / "data", 22, 50)
    changes = [*brief, "dalle.train.epochs=0.5", f"storage={root}"]
    result = in_process.run("subject", data, "rehearsed", changes)
    trainings = [job for job in in_process.jobs if job.kind == "dalle"]
    tokens = [Manifest.load(job.sources["tokens"]).details["shard_sizes"] for job in trainings]
    assert [(sum(each["train"]), sum(each["eval"])) for each in tokens] == [(22, 0), (19, 3)]
    assert sum(job.kind == "tokens" for job in in_process.jobs) == 1
    chosen = Manifest.load(result["stages"]["choose"]["uri"])
    assert chosen.inputs["tokens"] == trainings[0].inputs["tokens"]
    assert "On 3 images that a rehearsal" in Path(result["choice"]["report"]).read_text()

    # gc keeps the rehearsal of a registered model, and nothing of a run that was abandoned.
    before = set(root.glob("[dprc]*/*/manifest.json"))
    unused = [*changes, "dalle.train.steps=2", "choose.held_out_images=0"]
    abandoned = in_process.run("subject", data, "rehearsed", unused, "choose")
    collect(str(root), 0, remove=True)
    assert not Manifest.find(abandoned["stages"]["train_dalle"]["uri"])
    assert set(root.glob("[dprc]*/*/manifest.json")) == before

    root.rename(tmp_path / "moved")
    in_process.jobs.clear()
    in_process.run("subject", data, "rehearsed", [*changes, f"storage={tmp_path / 'moved'}"])
    assert in_process.jobs == []
    step = min(map(int, result["choice"]["measures"].keys() - {str(chosen.metrics["steps"])}))
    assert checkpoint(result["model"], step)["champion"] == result["model"]


def test_plan_counts_class_images_and_a_rehearsal_on_one_of_two_gpus(monkeypatch):
    def training(*changes):
        changes = ["compute.accelerator=h100", "dalle.train.steps=null", *changes]
        return Estimate.of(Plan.of(load_config("subject", overrides=changes))).models["dalle"]

    plain = training("plan.images=20", "choose.held_out_images=0")
    assert (plain.steps, plain.epochs) == (4000, 200)
    both = training("plan.images=20", "dalle.prior={images: 9, prompt: a dog}")
    assert (both.steps, both.epochs) == (8000, 200)
    assert both.hours == pytest.approx(4 * plain.hours)
    monkeypatch.setattr(capacity, "num_local_gpus", lambda: 2)
    assert capacity.expected_mesh(load_config("subject").compute).size == 1


def test_images_that_the_user_set_aside_are_never_trained_on(brief, in_process, tmp_path):
    photos(tmp_path / "train", 4, 90)
    photos(tmp_path / "test", 2, 95)
    for data, changes in {
        tmp_path: [],
        tmp_path / "train": [f"data.eval_source={tmp_path / 'test'}"],
    }.items():
        result = in_process.run("subject", data, "set-aside", [*brief, *changes], "encode")
        sizes = Manifest.load(result["stages"]["encode"]["uri"]).details["shard_sizes"]
        assert (sum(sizes["train"]), sum(sizes["eval"])) == (4, 2)


def test_further_images_without_captions_measure_it(dog, in_process, tmp_path):
    changes = ["evaluate.samples_per_prompt=1", "dalle.train.precision=fp32"]
    found = evaluation("models:/rex/1", str(photos(tmp_path, 3, 70)), changes)["metrics"]
    assert found["image_loss"] < found["base_image_loss"]


def test_lora_chooses_with_its_own_held_out_images(brief, in_process, tmp_path):
    data = write_frames(tmp_path, [SQUARE] * 24, first=400)
    changes = [each for each in brief if "trigger" not in each]
    result = in_process.run("lora", data, "chosen-lora", [*changes, "dalle.train.epochs=1"])
    assert sum(job.kind == "dalle" for job in in_process.jobs) == 1
    page = Path(result["choice"]["report"]).read_text()
    assert "On 4 images that are held out" in page and "circle on a beach" in page
    assert min(each["overfitting"] for each in result["choice"]["measures"].values()) == 0
    assert "image_loss" in result["stages"]["evaluate"]["metrics"]


@pytest.fixture
def batches(monkeypatch):
    """The examples of each training step."""
    seen, real = [], Denoiser.inputs

    def inputs(self, examples, text_length):
        if examples[0].noise_key:
            seen.append(examples)
        return real(self, examples, text_length)

    monkeypatch.setattr(Denoiser, "inputs", inputs)
    return seen


def test_class_images_are_drawn_once_and_take_every_other_step(dog, in_process, batches, tmp_path):
    changes = [*dog.changes, "dalle.prior.images=3", "dalle.train.epochs=1"]
    in_process.run("subject", dog.data, "prior", changes, "train_dalle")
    (job,) = (each for each in in_process.jobs if each.kind == "class_images")
    drawn = Manifest.load(job.output)
    latents = np.load(drawn.files["latents.npy"].url)
    assert drawn.details["prompt"] == "a photo of a dog"
    assert len(batches) == 10
    assert len({each.latents.tobytes() for (each,) in batches[::2]}) == 5
    assert np.array_equal([each.latents for (each,) in batches[1::2]], latents[[0, 1, 2, 0, 1]])
    in_process.run("subject", photos(tmp_path, 4, 30), "prior", changes, "train_dalle")
    assert sum(each.kind == "class_images" for each in in_process.jobs) == 1


def test_masks_weight_the_loss_and_follow_mirroring(brief, in_process, batches, tmp_path):
    photos(tmp_path, 3, 80)
    changes = [*brief, "dalle.masked_loss=true", "dalle.mirror=true", "data.image_size=64"]
    changes += ["dalle.train.epochs=6"]
    with pytest.raises(UserError, match="no image has a mask"):
        in_process.run("subject", tmp_path, "masked", changes, "train_dalle")
    left = np.zeros((128, 128), np.uint8)
    left[:, :64] = 1
    Image.fromarray(left).save(tmp_path / "80-masklabel.png")
    in_process.run("subject", tmp_path, "masked", changes, "train_dalle")
    masked = [each for (each,) in batches if each.loss_weights is not None]
    assert (len(batches), len(masked)) == (18, 6)
    sides = {}
    for each in masked:
        first, *_, last = each.loss_weights[0]
        assert each.loss_weights.mean() == pytest.approx(1)
        assert max(first, last) / min(first, last) == pytest.approx(10)
        sides.setdefault(each.latents.tobytes(), set()).add(first > last)
    assert sorted(map(list, sides.values())) == [[False], [True]]

    Image.fromarray(left[:64]).save(tmp_path / "80-masklabel.png")
    with pytest.raises(UserError, match=r"80-masklabel\.png has other proportions"):
        in_process.run("subject", tmp_path, "masked", changes, "train_dalle")


def test_the_loss_counts_each_cell_by_its_weight(dog):
    bundle = load_bundle(dog.result["model"], "cpu")
    model = bundle._sampler.model
    latents = np.random.default_rng(0).standard_normal((2, 2, model.spec.latents.channels))
    example = Example("text_to_image", *bundle._tokenizer.encode([TRIGGER]), latents.astype("f2"))

    def loss(weights):
        weighted = replace(example, loss_weights=weights and np.float32(weights))
        return model(*model.inputs([weighted], None))["loss"].item()

    left, right = loss([[2, 0], [2, 0]]), loss([[0, 2], [0, 2]])
    assert left != right and (left + right) / 2 == pytest.approx(loss(None))


def test_what_cannot_work_is_refused_by_name(dog, in_process):
    refusals = {
        "data.trigger=null": "A subject needs words",
        "dalle.train.patience=2": "need held-out images",
        "choose.scenes=[a beach, a forest]": "where the subject goes",
    }
    for change, message in refusals.items():
        with pytest.raises(UserError, match=message):
            in_process.run("subject", dog.data, "rex-refused", [*dog.changes, change])
    with pytest.raises(UserError, match=r"needs choose\.subject_class"):
        changes = [*dog.changes, "data.trigger=ohwx", "dalle.prior.images=2"]
        in_process.run("subject", dog.data, "rex-refused", changes)
    with pytest.raises(UserError, match="learned from every image"):
        evaluation("models:/rex/1")
    with pytest.raises(UserError, match="ranks its runs on held-out images"):
        sweep("subject", ["seed=0,1"], str(dog.data), overrides=dog.changes)
    with pytest.raises(UserError, match="Add --data SOURCE"):
        comparison(["models:/rex/1", dog.changes[0].partition("=")[2]])
    assert not in_process.jobs
