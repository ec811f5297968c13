"""What a person reads of a run: the plan, the card, the terminal, and Weights & Biases."""

import json

import pytest

from flows.execution.run_names import is_random
from infra import storage, tracking
from infra.errors import UserError
from tasks import load_bundle
from tasks.evaluation.metrics.junk import weak_tasks
from tasks.inference.batch_task import queries_in
from tasks.inference.publishing.export import export_model
from tasks.reporting.markdown import code
from tasks.reporting.states import in_form_terms
from tests.flows.support import BRIEF
from tests.support import tessera_here, tessera_json_here


def test_the_plan_opens_with_its_answer_and_keeps_the_settings_for_a_flag():
    text = tessera_here("plan", "coco").stdout
    assert [line.split(":")[0] for line in text.splitlines()[:3]] == ["Fits", "Time", "Cost"]
    assert "estimated at 30% MFU" in text and "num_layers" not in text
    assert "num_layers" in tessera_here("plan", "coco", "--verbose").stdout


def test_hours_follow_the_mfu_and_cost_the_price():
    plain = tessera_json_here("plan", "coco")
    other = tessera_json_here("plan", "coco", "--set", "plan={mfu: 0.6, price: 2}")
    assert other["hours"] == pytest.approx(plain["hours"] / 2)
    assert other["cost"] == pytest.approx(other["hours"] * 16 * 2)
    model = plain["models"]["dalle"]
    flops = 60_000 * 256 * model["flops_per_sample"]
    hours = plain["estimate"]["models"]["dalle"]["hours"]
    assert hours == pytest.approx(flops / (16 * 197e12 * 0.3) / 3600)
    unknown = tessera_json_here("plan", "small", "--set", "compute.device=cpu")
    assert (unknown["hours"], unknown["cost"]) == (None, None)


def test_thousands_of_epochs_get_a_warning(images):
    arguments = ["plan", "base", "--set", "compute.accelerator=l4"]
    assert "epochs of 46 images" in tessera_json_here(*arguments, "--data", images)["warnings"][0]
    assert tessera_json_here(*arguments, "--set", "plan.images=1000000")["warnings"] == []


def test_a_run_names_its_losses_prints_its_previews_and_says_what_it_reused(
    pair, images, in_process, capfd, tmp_path
):
    changes = [*BRIEF, f"storage={tmp_path}", "vae.reuse=models:/pair/1"]
    in_process.run("smoke", images, "told", changes, "evaluate")
    said = capfd.readouterr().err
    assert "train_vae   reused" in said
    assert "held-out loss" in said and "held-out image loss" in said
    assert storage.exists(said.partition("Preview at step 10: ")[2].split()[0])


def test_the_card_has_the_data_the_recipe_samples_prompts_and_warnings(pair, images, tmp_path):
    export_model("models:/pair/2", tmp_path)
    card = (tmp_path / "README.md").read_text()
    num_train = pair[1]["stages"]["shard"]["metrics"]["num_train"]
    for words in (
        "| Recipe | `smoke` |",
        f"| Data | `{images.name}` |",
        f"{num_train} to train on",
        "trained for 10 steps of 16 images",
        "| Image loss |",
        "## Example prompts",
        "pip install -r requirements.txt",
        "(samples.png)",
        "**Warning.** This model upscales no better than bicubic interpolation",
    ):
        assert words in card
    assert (tmp_path / "samples.png").exists()
    assert str(images.parent) not in card and "image_loss" not in card


def test_a_weak_task_warns_once_wherever_the_model_is_loaded_from(pair, images, tmp_path, caplog):
    export_model("models:/pair/2", tmp_path)
    for model in ("models:/pair/2", tmp_path, pair[1]["stages"]["register"]["uri"]):
        caplog.clear()
        (bundle := load_bundle(model)).generate("a red circle")
        assert not caplog.messages
        for _ in range(2):
            bundle.upscale(images / "0.png", mode="low-level")
        assert caplog.messages == [bundle.caveats["super_resolution"]]


@pytest.mark.parametrize(
    ("metrics", "weak"),
    [
        ({"upscale_psnr": 11, "bicubic_psnr": 26, "upscale_ssim": 0.4, "bicubic_ssim": 0.9}, 1),
        ({"upscale_psnr": 25, "bicubic_psnr": 26, "upscale_ssim": 0.95, "bicubic_ssim": 0.9}, 0),
        ({"rank_accuracy": 0.1, "rank_accuracy_by_chance": 0.1}, 1),
        ({"edge_f1": 0.6, "edge_f1_unconditioned": 0.3}, 0),
        ({"edge_f1": 0.2, "edge_f1_unconditioned": 0.3}, 1),
    ],
)
def test_a_task_is_weak_unless_it_beats_its_baseline_in_some_measure(metrics, weak):
    assert len(weak_tasks(metrics)) == weak


def test_mlflows_run_is_named_and_tagged_by_model_version_and_outcome(pair):
    client = tracking.client()
    run = client.get_run(client.get_model_version("pair", "2").run_id)
    assert run.info.run_name == "pair v2 promoted"
    assert (run.data.tags["tessera.version"], run.data.tags["tessera.outcome"]) == ("2", "promoted")
    assert run.data.tags["tessera.train_vae"] == "cached"


@pytest.mark.slow
def test_weights_and_biases_gets_curves_and_images_offline(
    images, in_process, monkeypatch, tmp_path
):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    monkeypatch.setenv("TESSERA_HOME", str(tmp_path))
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    in_process.run("smoke", images, "watched", [*BRIEF, "wandb=birds"])
    wandb.teardown()
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    steps = [
        json.loads(item.value_json)
        for record in map(Record.FromString, records(log.read_bytes()))
        for item in record.history.item
        if (item.key or item.nested_key[0]) == "train_vae/step"
    ]
    assert steps == [10, 20, 30]
    assert b"watched v1 promoted" in log.read_bytes()
    assert list(log.parent.glob("files/media/images/evaluation/samples*.png"))


def records(log):
    """Of a LevelDB log after a header of seven bytes: each has a checksum, a length and a type."""
    place, pieces = 7, b""
    while place < len(log):
        place += (left := -place % 2**15) * (left < 7)  # The end of a block is padding.
        size, kind = int.from_bytes(log[place + 4 : place + 6], "little"), log[place + 6]
        pieces, place = pieces + log[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):  # Whole, or the last piece.
            yield pieces
            pieces = b""


@pytest.mark.parametrize(
    ("message", "in_a_form"),
    [
        ("Add --data SOURCE, or set data.source.", 'Fill in "data", or set data.source.'),
        ("Add --set a=1 --set b=2", "Add the overrides a=1, b=2"),
        ("Run `tessera verify X --repair`.", "Run `tessera verify X --repair`."),
    ],
)
def test_a_message_speaks_of_the_forms_fields(message, in_a_form):
    assert in_form_terms(message) == in_a_form


def test_only_a_name_that_prefect_made_up_is_replaced():
    from prefect.utilities.names import generate_slug

    assert all(is_random(generate_slug(2)) for _ in range(200))
    assert all(
        map(is_random, ["Sleek-Vicuña", "mu412-canis-majoris-void", "tau-bohr", "xi3-ito-k"])
    )
    assert not any(map(is_random, ["by-hand", "birds v3 promoted", "second try", "beta-test"]))


def test_typed_prompts_are_drawn_and_a_mistyped_path_is_not():
    assert [each.text for each in queries_in("a cat\n\na dog.", "generate", False)] == [
        "a cat",
        "a dog.",
    ]
    with pytest.raises(UserError, match=r"promts\.txt"):
        queries_in("promts.txt", "generate", False)


@pytest.mark.parametrize("text", ["a `b` | c", "`` x", "<b>\n# y"])
def test_a_caption_stays_text_in_markdown(text):
    from markdown_it import MarkdownIt

    (only,) = MarkdownIt().parseInline(code(text))[0].children
    assert (only.type, only.content) == ("code_inline", " ".join(text.split()))
