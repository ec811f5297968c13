"""The evaluation job on the meshes of the TPU recipes, with the flash attention wrapper."""

import dataclasses
import json
from pathlib import Path

import pytest

from flows.config import load_config
from flows.planning.capacity import expected_mesh
from infra.devices.compute import ComputeConfig
from infra.storage.manifest import Manifest
from models.tasks import TASKS
from tests.devices.support import hosts, needs_xla
from tests.in_process import InProcess
from tests.stored.make_home import write_images

pytestmark = [needs_xla, pytest.mark.slow]


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    """An evaluation job of a model that knows every task, done on the CPU."""
    folder = tmp_path_factory.mktemp("meshes")
    write_images(folder / "images")
    train = {"steps": 5, "batch_size": 32, "precision": "fp32"}
    config = {
        "data": {"source": f"{folder}/images", "image_size": 8, "eval_fraction": 0.2},
        "vae": {"model": {"stages": [[1, 8]], "stack_factor": 2}, "train": train},
        "dalle": {
            "tasks": dict.fromkeys(TASKS, 1),
            "model": {"width": 32, "num_layers": 1, "num_heads": 4},
            "train": train,
        },
        "evaluate": {"prompts": ["a red circle"], "samples_per_prompt": 1, "task_samples": 3},
    }
    (folder / "tiny.yaml").write_text(json.dumps(config))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TESSERA_HOME", str(folder / "home"))
        pipeline = InProcess(patch)
        pipeline.run(folder / "tiny.yaml", overrides=["vae.min_code_usage=0"], until="evaluate")
    return pipeline.jobs[-1]


def on_virtual_chips(job, recipe):
    mesh = load_config(recipe).compute.mesh
    job = dataclasses.replace(job, key=recipe, compute=ComputeConfig(device="xla", mesh=mesh))
    count = expected_mesh(load_config(recipe).compute).size
    with hosts(1, "tests.devices.pallas", job.write(), CPU_NUM_DEVICES=str(count)) as (process,):
        assert process.wait() == 0, [each.read_text() for each in Path(job.url()).rglob("end*/*")]
    return job


@pytest.mark.parametrize("recipe", ["coco", "12b"])
def test_every_task_is_evaluated_as_on_the_cpu(evaluated, recipe):
    found = Manifest.load(on_virtual_chips(evaluated, recipe).output).metrics
    assert found == pytest.approx(Manifest.load(evaluated.output).metrics, rel=1e-3, abs=1e-4)
    assert {f"{task}_loss" for task in TASKS if task != "text_to_image"} <= found.keys()
