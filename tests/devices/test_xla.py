"""The real XLA compiler and partitioner, on four virtual CPU devices."""

import pytest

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
    needs_xla,
    play,
)

pytestmark = [needs_xla, pytest.mark.slow]

RUNS = {
    "fsdp": ("train", (1, 4, 1), {"microbatch_size": 1}),
    "fsdp_model": ("train", (1, 2, 2), {"sample": True, "poisoned": [3]}),
    "average": ("train", (1, 2, 2), {"ema_decay": 0.9, "eval_every": 4, "sample": True}),
    "adafactor": ("train", (1, 2, 2), {"optimizer": "adafactor"}),
    "vae": (
        "train",
        (1, 2, 2),
        {"vae": True, "activation_checkpointing": True, "optimizer": "muon"},
    ),
}
SCRIPT = RUNS | {
    "stopped": ("train", (1, 2, 2), {"folder": "moved", "stop_after": 4}),
    "moved": ("train", (4, 1, 1), {"sample": True}),
    "bf16": ("train", (1, 2, 2), {"precision": "bf16", "optimizer": "muon"}),
    "flow": ("flow", (1, 2, 2), {}),
    "buckets": ("buckets", (1, 2, 2), {}),
    "adapters": ("adapters", (2, 2, 1), {}),
    "adapters_bf16": ("adapters", (1, 4, 1), {"precision": "bf16"}),
    "klein": ("pipeline", (1, 4, 1), {"family": "klein"}),
    "adversarial": ("adversarial", (1, 4, 1), {}),
    "others": ("others", (1, 2, 2), {}),
    "settle": ("settle", (1, 2, 2), {}),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return play("xla", 1, tmp_path_factory.mktemp("xla"), SCRIPT)


@pytest.mark.parametrize("name", [*RUNS, "moved"])
def test_a_mesh_follows_one_device(results, name):
    assert_follows_one_device(results[name], SCRIPT[name][2])


@pytest.mark.parametrize("name", ["fsdp", "fsdp_model", "adafactor", "moved"])
def test_weights_and_state_are_split_as_planned(results, name):
    assert_split_as_planned(results[name], *SCRIPT[name][1:], xla=True)


def test_other_tasks_and_options_follow_one_device(results):
    assert_others_follow_one_device(results["others"])


def test_a_flow_model_follows_one_device(results):
    assert_flow_follows_one_device(results["flow"])


def test_buckets_follow_one_device(results):
    assert_buckets_follow_one_device(results["buckets"])


def test_each_bucket_is_compiled_once(results):
    assert results["buckets"][0]["compiled"] == [1, 1, 0, 0, 0] * 2


def test_lora_on_janus_follows_one_device(results):
    assert_adapters_follow_one_device(results["adapters"], results["adapters_bf16"])


def test_lora_on_klein_follows_one_device(results):
    assert_a_pipeline_follows_one_device(results["klein"], "klein")


def test_a_vae_with_discriminators_follows_one_device(results):
    assert_adversarial_training_follows_one_device(results["adversarial"])


def test_bfloat16_follows_float32(results):
    found = results["bf16"][0]["losses"]
    wanted = alone({"optimizer": "muon"})["losses"]
    assert found == pytest.approx(wanted, abs=0.03)
    assert found != pytest.approx(wanted, abs=1e-4)


def test_a_replacement_finds_its_programs_in_storage(tmp_path):
    first, second = (play("xla", 1, tmp_path, {"a": ("restart", (1, 4, 1), {})}) for _ in "ab")
    # The CPU's runtime finds each program but cannot load it, so a TPU has yet to show that part.
    (count,) = first["a"][0].values()
    assert first["a"][0] == {"PersistentCacheMiss": count}
    assert second["a"][0] == {"PersistentCacheDeserializeFailure": count}


def test_a_step_is_traced_once(results):
    (found,) = results["settle"]
    assert found["traced"] == 1


def test_compiling_stops_after_warm_up_and_nothing_falls_back(results):
    (found,) = results["settle"]
    assert found["steps"][0] < found["steps"][4]  # By then it has evaluated and saved once.
    assert set(found["steps"][4:]) == {found["steps"][4]}
    assert set(found["drawings"]) == {found["drawings"][0]}
    assert found["fallbacks"] == []
    assert found["control"]
