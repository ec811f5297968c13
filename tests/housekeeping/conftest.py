import json
import shutil
from collections import OrderedDict
from pathlib import Path

import pytest
from PIL import Image

from infra import storage
from tasks.demo import shapes
from tests.buckets import bucket, gs, s3  # noqa: F401
from tests.in_process import InProcess

CONFIG = {
    "name": "kept",
    "data": {"image_size": 8, "eval_fraction": 0.25, "shard_size": 8},
    "vae": {
        "model": {"stages": [[1, 8]], "levels": [3, 3, 3]},
        "train": {"steps": 4, "batch_size": 8},
        "min_code_usage": 0,
    },
    "dalle": {
        "model": {"width": 16, "num_layers": 1, "num_heads": 2},
        "train": {"steps": 2, "batch_size": 8},
    },
    "evaluate": {"prompts": ["a red circle"], "samples_per_prompt": 1},
    "promote": {"when": "always"},
}


class Workspace:
    """A home with three versions. The second is tuned from a path, the third from a version."""

    def __init__(self, home, config, runner):
        self.home = home
        self.config = config
        self.runner = runner
        self.root = home / "storage"
        self.results = []

    def run(self, *overrides, until="register"):
        return self.runner.run(self.config, overrides=overrides, until=until)

    def output(self, stage, version=1):
        return self.root.joinpath(
            *Path(self.results[version - 1]["stages"][stage]["uri"]).parts[-2:]
        )

    def file(self, pattern, within=None):
        return sorted((within or self.root).glob(pattern))[0]


@pytest.fixture(scope="package")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    (images := folder / "images").mkdir()
    for number, pair in enumerate(shapes.TRAINED[:20]):
        Image.fromarray(shapes.draw(*pair, 24, 24, 14)).save(images / f"{number}.png")
        (images / f"{number}.txt").write_text(shapes.caption(*pair))
    config = CONFIG | {"data": CONFIG["data"] | {"source": str(images)}}
    (folder / "kept.yaml").write_text(json.dumps(config))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TESSERA_HOME", str(folder / "the home"))
        made = Workspace(storage.home(), folder / "kept.yaml", InProcess(patch))
        made.results.append(made.run())
        made.results.append(made.run(f"dalle.init={made.output('train_dalle')}"))
        made.results.append(made.run("dalle.init=models:/kept/2"))
    return made


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    """MLflow remembers each run's folder, which differs between copies of a home."""
    cache = "mlflow.tracking._tracking_service.utils._artifact_repos_cache"
    monkeypatch.setattr(cache, OrderedDict())


@pytest.fixture
def workspace(original, in_process, tmp_path, monkeypatch):
    """A copy of the original, to damage."""
    home = shutil.copytree(original.home, tmp_path / "copied home")
    monkeypatch.setenv("TESSERA_HOME", str(home))
    copy = Workspace(home, original.config, in_process)
    copy.results = original.results
    return copy
