"""FSDP2 and tensor parallelism on four processes, over gloo."""

import pytest

from infra.storage.manifest import Manifest
from models.io.weights import StoredTensors
from tasks.artifacts.bundles import locator
from tests.devices.support import (
    alone,
    assert_a_pipeline_follows_one_device,
    assert_adapters_follow_one_device,
    assert_adversarial_training_follows_one_device,
    assert_buckets_follow_one_device,
    assert_flow_follows_one_device,
    assert_follows_one_device,
    assert_others_follow_one_device,
    assert_split_as_planned,
    play,
)
from tests.training import toy

pytestmark = pytest.mark.slow

RUNS = {
    "data": ("train", (4, 1, 1), {}),
    "fsdp": ("train", (1, 4, 1), {"sample": True}),
    "data_fsdp": ("train", (2, 2, 1), {"microbatch_size": 1, "poisoned": [3]}),
    "data_model": ("train", (2, 1, 2), {"sample": True}),
    "fsdp_model": ("train", (1, 2, 2), {"activation_checkpointing": True, "sample": True}),
    "average": ("train", (1, 2, 2), {"ema_decay": 0.9, "eval_every": 4, "sample": True}),
    "dropout": ("train", (1, 2, 2), {"dropout": 0.2, "microbatch_size": 2}),
    "adafactor": ("train", (1, 2, 2), {"optimizer": "adafactor"}),
    "muon": ("train", (1, 2, 2), {"optimizer": "muon"}),
    "vae": ("train", (1, 2, 2), {"vae": True}),  # Its 3 and 6 channels split unevenly.
    "vae_adafactor": ("train", (1, 4, 1), {"vae": True, "optimizer": "adafactor"}),
    "vae_muon": ("train", (1, 4, 1), {"vae": True, "optimizer": "muon"}),
}
SCRIPT = RUNS | {
    "stopped": ("train", (1, 2, 2), {"folder": "moved", "stop_after": 4}),
    "moved": ("train", (4, 1, 1), {"sample": True}),
    "flow": ("flow", (1, 2, 2), {}),
    "buckets": ("buckets", (1, 2, 2), {}),
    "adapters": ("adapters", (2, 2, 1), {}),
    "adapters_bf16": ("adapters", (1, 4, 1), {"precision": "bf16"}),
    "qwen_image": ("pipeline", (1, 4, 1), {"family": "qwen_image"}),
    "sdxl": ("pipeline", (2, 2, 1), {"family": "sdxl"}),
    "adversarial": ("adversarial", (1, 4, 1), {}),
    "others": ("others", (1, 2, 2), {}),
    "bf16": ("train", (1, 2, 2), {"precision": "bf16", "optimizer": "muon", "microbatch_size": 2}),
    "calls": ("collectives", (2, 2, 1), {"precision": "bf16"}),
    "left": ("train", (1, 2, 2), {"stop_after": 7, "checkpoint_every": 5}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gloo")


@pytest.fixture(scope="module")
def results(folder):
    return play("cpu", 4, folder, SCRIPT)


@pytest.mark.parametrize("name", [*RUNS, "moved"])
def test_every_host_follows_one_device(results, name):
    assert_follows_one_device(results[name], SCRIPT[name][2])


@pytest.mark.parametrize("name", [name for name in RUNS if "vae" not in name])
def test_weights_and_state_are_split_as_planned(results, name):
    assert_split_as_planned(results[name], *RUNS[name][1:])


def test_other_tasks_and_options_follow_one_device(results):
    assert_others_follow_one_device(results["others"])


def test_a_flow_model_follows_one_device(results):
    assert_flow_follows_one_device(results["flow"])


def test_buckets_follow_one_device(results):
    assert_buckets_follow_one_device(results["buckets"])


def test_lora_on_janus_follows_one_device(results):
    assert_adapters_follow_one_device(results["adapters"], results["adapters_bf16"])


@pytest.mark.parametrize(("family", "ways"), [("qwen_image", 4), ("sdxl", 2)])
def test_lora_on_a_pipeline_follows_one_device_and_divides_the_base(results, family, ways):
    whole = assert_a_pipeline_follows_one_device(results[family], family)
    assert results[family][0]["frozen"] == pytest.approx(whole["frozen"] / ways, rel=0.05)


def test_a_vae_with_discriminators_follows_one_device(results):
    assert_adversarial_training_follows_one_device(results["adversarial"])


def test_bfloat16_follows_float32(results):
    found = results["bf16"][0]["losses"]
    wanted = alone({"optimizer": "muon"})["losses"]
    assert found == pytest.approx(wanted, abs=0.03)


def test_weights_are_gathered_in_bfloat16_and_gradients_reduced_once_a_step(results):
    calls = results["calls"][0]["calls"]
    assert calls.pop("all_gather_into_tensor torch.bfloat16")
    # Two blocks, and the rest of the model.
    assert calls == {"reduce_scatter_tensor torch.float32": 3, "all_reduce torch.float32": 3}


def test_each_matrix_is_orthogonalised_by_one_rank(results):
    counts = [each["matrices"] for each in results["calls"]]
    assert sum(counts) == 2 * 6 > 2 * max(counts)


def test_each_host_loads_only_its_rows(results):
    assert [each["rows"] for each in results["fsdp"]] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert [each["rows"][0] for each in results["fsdp_model"]] == [0, 0, 4, 4]


def test_all_stop_when_one_is_asked_to(results):
    assert results["stopped"] == [{"stopped": "Stopped at step 4, with a checkpoint."}] * 4


def test_each_host_stores_its_piece_and_copies_are_stored_once(results, folder):
    for name, num_pieces in {"fsdp_model": 4, "data_fsdp": 2, "data": 1}.items():
        files = Manifest.load(str(folder / name / "step-000000010")).files
        assert sum(each.startswith("transformer-") for each in files) == num_pieces
        stored = StoredTensors("transformer", locator(files))
        assert stored.read("layers.0.mlp.out.weight", (32, 128)).count_nonzero() == 32 * 128


def test_one_device_goes_on_from_a_mesh_past_a_damaged_piece(results, folder, tmp_path, caplog):
    (piece,) = folder.glob("left/step-*7/optimizer-00003-*")
    piece.write_bytes(piece.read_bytes()[:-1] + b"?")
    losses = toy.losses(toy.train(folder / "left"))
    assert piece.name in caplog.text
    assert losses[:5] == results["fsdp_model"][0]["losses"][:5]
    assert losses == pytest.approx(toy.losses(toy.train(tmp_path)), abs=1e-4)
