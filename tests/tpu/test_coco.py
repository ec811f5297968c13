"""`tessera run coco`, from photographs to a registered model, on a fake slice."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image
from skimage import data

from infra import storage, tracking
from tasks import load_bundle
from tests.devices import pallas
from tests.devices.support import needs_xla
from tests.support import tessera
from tests.tpu.cloud import Fate
from tests.tpu.support import wait_for, with_timing

pytestmark = needs_xla

SMALLER = [
    "compute.tpu.type=v5e-4",
    "data={image_size: 16, eval_fraction: 0.25}",
    "vae.model={stages: [[1, 8], [1, 8]], levels: [4, 4]}",
    "vae.loss={perceptual_weight: 0, adversarial_weight: 0}",  # It would take minutes to compile.
    "vae.train={steps: 60, batch_size: 16, eval_samples: 16}",
    "dalle.model={width: 16, num_layers: 1, num_heads: 1}",
    "dalle.text={vocab_size: 300, max_tokens: 6}",
    "dalle.train={steps: 12, batch_size: 16, eval_samples: 16, log_every: 2, checkpoint_every: 4}",
    "evaluate={samples_per_prompt: 1, max_samples: 16, task_samples: 5}",
]
# Each job attaches the flash wrapper, and prints the name of every kernel that it traces.
_ATTACH = (
    "import pallas; run = pallas._run; "
    "pallas._run = lambda *given: print(given[1][0]) or run(*given); pallas.attach()"
)
WITH_FLASH = (
    f"cp {shlex.quote(pallas.__file__)} code; sed -i '1a {_ATTACH}' code/tasks/jobs/__main__.py"
)


@pytest.fixture
def photographs(tmp_path):
    (folder := tmp_path / "photographs").mkdir()
    for name in ("astronaut", "cat", "coffee", "rocket"):
        whole = Image.fromarray(getattr(data, name)())
        for number in range(20):
            left = 12 * number
            top = 5 * number
            whole.crop((left, top, left + 200, top + 200)).save(folder / f"{name}-{number}.jpg")
            (folder / f"{name}-{number}.txt").write_text(f"a photograph of the {name}")
    return folder


def test_coco_outlasts_a_preemption_and_is_registered(
    cloud, bucket, photographs, services, monkeypatch
):
    with_timing(monkeypatch, beat=0.5, request=60, idle=300, silence=300)
    cloud.fates = [Fate(install=WITH_FLASH, is_real=True)] * 2
    settings = [*SMALLER, f"storage={bucket}/coco", "compute.tpu.project=my-project"]
    options = [part for each in settings for part in ("--set", each)]
    fs, jobs = storage.filesystem(f"{bucket}/coco/jobs")

    def transformer_has_saved():
        names = fs.find(jobs)
        return any("/dalle-" in n and "/step-" in n and n.endswith("manifest.json") for n in names)

    with ThreadPoolExecutor() as pool:
        flow = pool.submit(tessera, "run", "coco", "--data", photographs, *options, "--json")
        wait_for(lambda: flow.done() or transformer_has_saved(), seconds=1500)
        if not flow.done():
            cloud.preempt()
        done = flow.result()
    result = json.loads(done.stdout)
    assert (result["model"], cloud.resources) == ("models:/coco/1", {})
    assert "The slice was preempted" in done.stderr
    assert "Ray" not in done.stderr

    first, second = (each.machines[0].log.split("Starting gs://")[1:] for each in cloud.history)
    kinds = [log.partition("/jobs/")[2].partition("-")[0] for log in first + second]
    assert kinds == ["vae", "tokens", "dalle", "dalle", "evaluation"]
    resumed, evaluation = second
    assert "Resuming from the checkpoint" in resumed
    assert "_flash_attention_bwd_dkv" in resumed
    assert "_flash_attention_impl" in evaluation

    client = tracking.client()
    run = client.get_run(client.get_model_version("coco", "1").run_id)
    assert run.data.metrics["tpu/chip_hours"] > 0
    curve = client.get_metric_history(run.info.run_id, "train_dalle/loss")
    assert sorted(each.step for each in curve) == [2, 4, 6, 8, 10, 12]
    (image,) = load_bundle(result["model"]).generate(["a photograph of the cat"])
    assert image.size == (16, 16)
