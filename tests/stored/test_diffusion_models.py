"""A workspace of format 3, with buckets, continuous latents and a subject's LoRA."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock

from tasks import load_bundle
from tests.in_process import InProcess
from tests.stored.make_diffusion import MODELS, run
from tests.stored.make_home import PROMPT, place_of

_NAME = "format-3-home"


@pytest.fixture(scope="module")
def old():
    """The workspace in the place where it was made."""
    place = place_of(_NAME)
    with FileLock(f"{place}.lock"), pytest.MonkeyPatch.context() as patch:
        shutil.rmtree(place, ignore_errors=True)
        shutil.unpack_archive(Path(__file__).with_name(f"{_NAME}.tar.xz"), place, filter="data")
        patch.setenv("TESSERA_HOME", str(place / "home"))
        yield SimpleNamespace(place=place, pipeline=InProcess(patch))
        shutil.rmtree(place)


@pytest.mark.parametrize("name", MODELS)
def test_it_stays_cached_and_draws_what_it_drew(old, name):
    old.pipeline.jobs.clear()
    result = run(old.pipeline, old.place, name)
    assert (result["model"], old.pipeline.jobs) == (f"models:/{name}/1", [])
    drawn = np.stack(load_bundle(result["model"], "cpu").generate(PROMPT, 2)).astype(int)
    assert np.abs(drawn - np.load(old.place / f"{name}.npy")).max() <= 1  # Another CPU's rounding.


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_its_models_are_trained_further(old, name):
    result = run(old.pipeline, old.place, name, f"dalle.init=models:/{name}/1")
    assert result["model"] == f"models:/{name}/2"
    assert result["stages"]["encode"]["status"] == "cached"
    drawn = np.stack(load_bundle(result["model"], "cpu").generate(PROMPT, 2))
    assert not np.array_equal(drawn, np.load(old.place / f"{name}.npy"))
