"""`make chaos`: runs that are killed at seeded random moments end as an unbroken one does.

A moment is a file that the unbroken run published, and up to 50 ms more. Chosen by the clock alone,
most would fall in an import. The runs take three roads: codes and a transformer, a flow model on
continuous latents in buckets, and a LoRA in buckets whose checkpoint is chosen.
"""

import collections
import random
import re
import subprocess
import uuid
from types import SimpleNamespace

import pytest

from benchmarks.published.pipelines import random_pipeline
from infra import storage
from infra.storage.manifest import Manifest
from infra.tracking import registry
from tests.flows.support import SETTINGS, survivors
from tests.frames import write_frames
from tests.pipelines.support import brief_subject, save_judges
from tests.stored.make_diffusion import LATENTS
from tests.support import TESSERA, environment, tessera_json

_VICTIMS = ("flow", "trainer", "flow", "worker", "trainer")
_SHORT = [
    *("vae.train.steps=40", "vae.min_code_usage=0", "dalle.train.steps=30"),
    "evaluate.samples_per_prompt=1",
]
_SHORT_LORA = [
    *("data.image_size=64", "data.eval_fraction=0.3", "dalle.train.steps=12"),
    *("evaluate={num_prompts: 1, task_samples: 2}", "promote.min_caption_gain=null"),
]


def weights(result):
    """The hash of every file of weights that a stage stored, the chosen checkpoint's included."""
    stages = result["stages"]
    return {
        (stage, name): file.sha256
        for stage in stages.keys() & {"train_vae", "train_dalle", "choose"}
        for name, file in Manifest.load(stages[stage]["uri"]).files.items()
        if name.endswith(".safetensors")
    }


@pytest.fixture(scope="module", params=["codes", "latents", "lora"])
def road(request, images, tmp_path_factory):
    """Its name, and a function from a storage root and a model's name to its command."""
    folder = tmp_path_factory.mktemp(request.param)
    recipe, data, settings = "smoke", images, [*SETTINGS, *_SHORT]
    if request.param == "latents":
        data, settings = write_frames(folder / "frames"), LATENTS
    elif request.param == "lora":
        random_pipeline("klein").save_pretrained(folder / "klein")
        judges = save_judges(folder, folder / "klein")
        recipe, data = "lora", write_frames(folder / "frames")
        settings = [*brief_subject(folder / "klein", judges), *_SHORT_LORA]

    def arguments(root, name):
        changes = [*settings, "data.shard_size=16", f"storage={root}"]
        options = [part for each in changes for part in ("--set", each)]
        return ["run", recipe, "--data", data, "--name", name, *options]

    return SimpleNamespace(name=request.param, arguments=arguments)


@pytest.fixture(scope="module")
def unbroken(road, services, tmp_path_factory):
    """Its result, and patterns for what each kind of process published in each folder."""
    folder = tmp_path_factory.mktemp("unbroken")
    name = f"unbroken-{road.name}"
    env = {"TESSERA_TEST_FAULT": "TRACE .", "TESSERA_TEST_ONCE": folder / "trace"}
    result = tessera_json(*road.arguments(folder / "root", name), env=env)
    moments = collections.defaultdict(set)
    for line in (folder / "trace").read_text().splitlines():
        role, path = line.split(" ", 1)
        for start in (folder / "root", storage.home() / "artifacts" / name):
            if path.startswith(f"{start}/") and "/." not in path.removeprefix(str(start)):
                pattern = re.sub("[0-9a-f]{16,}", "[0-9a-f]+", path.removeprefix(str(start)))
                moments[role, re.match(r"/(jobs/\w+|\w*)", pattern)[0]].add(pattern)
    return SimpleNamespace(result=result, moments=moments, name=name)


@pytest.mark.parametrize("seed", range(7))
def test_a_killed_run_ends_like_the_unbroken_one(seed, road, unbroken, tmp_path):
    uniforms = random.Random(f"{road.name} {seed}")
    victim = _VICTIMS[seed % len(_VICTIMS)]
    name = f"chaos-{road.name}-{seed}"
    place = uniforms.choice(sorted(key for key in unbroken.moments if victim in ("flow", key[0])))
    moment = uniforms.choice(sorted(unbroken.moments[place]))
    mark = f"MARK_{uuid.uuid4().hex}"
    fault = {
        "TESSERA_TEST_FAULT": f"{'SIGKILL' if victim == 'flow' else 'DIE'} {moment}",
        "TESSERA_TEST_DELAY": uniforms.choice([0, uniforms.uniform(0, 0.05)]),
        "TESSERA_TEST_ONCE": tmp_path / "struck",
        mark: 1,
    }
    print(victim, fault)
    same = road.arguments(tmp_path / "root", name)
    killed = subprocess.run(
        [TESSERA, *map(str, same)], env=environment(fault), capture_output=True, text=True
    )
    assert (tmp_path / "struck").exists()
    # A worker is replaced, and a trainer may have just finished.
    expected = {"flow": [-9], "worker": [0], "trainer": [0, 1]}[victim]
    assert killed.returncode in expected, killed.stderr
    assert "Traceback" not in killed.stderr
    assert survivors(mark) == []

    result = tessera_json(*same, env={mark: 1})
    assert weights(result) == weights(unbroken.result) != {}
    assert registry.versions(name) == {registry.Version(name, 1): ["champion"]}
    assert len(registry.versions(f"{name}-vae")) == len(registry.versions(f"{unbroken.name}-vae"))
    assert survivors(mark) == []
