import shlex

import pytest

from flows.config import load_config, recipes
from flows.planning.plan import Plan
from infra.devices.compute import ComputeConfig
from infra.devices.mesh import MeshConfig
from infra.errors import UserError
from tests.support import tessera_here, tessera_json


def plan(recipe, *overrides):
    return Plan.of(load_config(recipe, overrides=overrides))


@pytest.mark.slow
def test_the_command_shows_12b_on_its_slice_and_starts_nothing(tmp_path):
    result = tessera_json("plan", "12b", env={"TESSERA_HOME": tmp_path / "home"})
    assert 12e9 < result["parameters"] < 12.5e9
    assert (result["fits"], result["mesh"]) == (True, {"data": 1, "fsdp": 8, "model": 4})
    assert 16 * result["parameters"] / 32 < result["bytes_per_device"] < 95 * 2**30
    assert result["config"]["dalle"]["model"]["width"] == 4096
    assert not list(tmp_path.glob("home/*"))  # Only the empty folder may be made, with its mode.
    assert (
        "It would fit with: --set"
        in tessera_here("plan", "12b", "--set", "compute.tpu.type=v4-8").stdout
    )


@pytest.mark.parametrize("recipe", recipes())
def test_every_recipe_fits_what_it_is_for(recipe):
    assert plan(recipe, *["compute.accelerator=l4"] * (recipe == "base")).fits


@pytest.mark.parametrize(
    "overrides",
    [
        ["compute.tpu.type=v5e-8"],
        ["compute.target=ray", "compute.accelerator=a100-40gb"],
        ["dalle.train.microbatch_size=128", "compute.tpu.type=v4-64"],
    ],
)
def test_what_it_says_would_fit_does(overrides):
    too_much = plan("12b", *overrides)
    assert not too_much.fits
    assert plan("12b", *overrides, *shlex.split(too_much.remedy())[1::2]).fits


def test_a_smaller_gpu_takes_smaller_microbatches():
    small, large = (
        plan("base", f"compute.accelerator={gpu}").models["dalle"] for gpu in ("t4", "h100")
    )
    assert small.microbatch_size < large.microbatch_size == 128


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["compute.mesh.model=64", "compute.tpu.type=v4-128"],
            "32 heads.* --set compute.mesh.model=32",
        ),
        (["compute.mesh.data=3"], "there are 32. One that fits"),
        (["vae.train.batch_size=16"], "splits that batch 32 ways"),
        (["compute.accelerator=h10"], "Did you mean h100"),
    ],
)
def test_a_mesh_that_cannot_work_is_explained(overrides, message):
    with pytest.raises(UserError, match=message):
        plan("12b", *overrides).as_json()


@pytest.mark.parametrize(
    ("device", "mesh", "gpus", "machines", "count"),
    [
        ("auto", (), 0, 1, 1),
        ("auto", (), 0, 3, 3),
        ("auto", (), 8, 1, 8),
        ("cpu", (), 8, 1, 1),
        ("auto", (None, None, 2), 8, 2, 8),
        ("auto", (1, 2, 2), 8, 1, 4),
        ("cpu", (2,), 0, 1, 2),
    ],
)
def test_the_number_of_processes_follows_the_devices(device, mesh, gpus, machines, count):
    compute = ComputeConfig(device=device, mesh=MeshConfig(*mesh))
    assert compute.num_processes(gpus, 16, machines) == count


@pytest.mark.parametrize(
    "place", ["target=local", "target=ray", "device=xla", "target=tpu", "accelerator=h100"]
)
@pytest.mark.parametrize(
    "size",
    [
        "dalle.model.width=1000000",
        "dalle.model.num_layers=1000000000",
        "vae.model.stages=[[2, 16], [2, 10000000]]",
    ],
)
def test_a_model_that_cannot_fit_is_refused_before_anything_is_stored(
    in_process, tmp_path, place, size
):
    overrides = [size, f"compute.{place}", f"storage={tmp_path}/root"]
    with pytest.raises(UserError, match=r"model has at least [\d,]+ parameters.* GiB, but"):
        in_process.run("smoke", overrides=overrides)
    with pytest.raises(UserError, match="Make the model smaller"):
        plan("smoke", *overrides)
    assert not (tmp_path / "root").exists()
