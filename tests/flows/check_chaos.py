"""`make chaos`: runs that are killed at seeded random moments end as an unbroken one does.

A moment is a file that the unbroken run published, and up to 50 ms more. Chosen by the clock alone,
most would fall in an import.
"""

import collections
import random
import re
import subprocess
import uuid
from types import SimpleNamespace

import pytest

from infra import storage
from infra.tracking import registry
from tests.flows.support import command, survivors, weights
from tests.support import TESSERA, environment, tessera_json

_VICTIMS = ("flow", "trainer", "flow", "worker", "trainer")
_SHORT = [
    *("vae.train.steps=40", "vae.min_code_usage=0", "dalle.train.steps=30"),
    *("data.shard_size=16", "evaluate.samples_per_prompt=1"),
]


def arguments(images, root, name):
    return command(images, *_SHORT, f"storage={root}", name=name)


@pytest.fixture(scope="module")
def unbroken(images, services, tmp_path_factory):
    """Its result, and patterns for what each kind of process published in each folder."""
    folder = tmp_path_factory.mktemp("unbroken")
    env = {"TESSERA_TEST_FAULT": "TRACE .", "TESSERA_TEST_ONCE": folder / "trace"}
    result = tessera_json(*arguments(images, folder / "root", "unbroken"), env=env)
    moments = collections.defaultdict(set)
    for line in (folder / "trace").read_text().splitlines():
        role, path = line.split(" ", 1)
        for start in (folder / "root", storage.home() / "artifacts" / "unbroken"):
            if path.startswith(f"{start}/") and "/." not in path.removeprefix(str(start)):
                pattern = re.sub("[0-9a-f]{16,}", "[0-9a-f]+", path.removeprefix(str(start)))
                moments[role, re.match(r"/(jobs/\w+|\w*)", pattern)[0]].add(pattern)
    return SimpleNamespace(result=result, moments=moments)


@pytest.mark.parametrize("seed", range(20))
def test_a_killed_run_ends_like_the_unbroken_one(seed, unbroken, images, tmp_path):
    uniforms = random.Random(seed)
    victim = _VICTIMS[seed % len(_VICTIMS)]
    name = f"chaos-{seed}"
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
    same = arguments(images, tmp_path / "root", name)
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
    for stage in ("train_vae", "train_dalle"):
        assert weights(result, stage) == weights(unbroken.result, stage)
    assert registry.versions(name) == {registry.Version(name, 1): ["champion"]}
    assert len(registry.versions(f"{name}-vae")) == 1
    assert survivors(mark) == []
