import json
import shutil
import uuid
from types import SimpleNamespace

import pytest
from PIL import Image

from models.tasks import TASKS
from tasks.demo import shapes
from tests.buckets import gs, s3  # noqa: F401
from tests.flows.catalogue import Catalogue
from tests.flows.support import BRIEF, command
from tests.flows.up import databases, told, up  # noqa: F401
from tests.support import tessera_json, tessera_json_here


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """A small captioned dataset. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("pictures")
    with (folder / "captions.jsonl").open("w") as captions:
        for number, pair in enumerate(shapes.TRAINED * 2):
            pixels = shapes.draw(*pair, 16 + number % 17, 24, 12)
            Image.fromarray(pixels).save(folder / f"{number}.png")
            row = {"image_path": f"{number}.png", "caption": shapes.caption(*pair)}
            print(json.dumps(row), file=captions)
    return folder


@pytest.fixture(scope="session")
def first(images, tmp_path_factory):
    """Run from a folder with the user's own modules under our packages' names."""
    project, mark = tmp_path_factory.mktemp("project"), f"MARK_{uuid.uuid4().hex}"
    for name in ("models", "tasks", "flows", "infra"):
        (project / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    data = shutil.copytree(images, project / "data")
    env = {"PREFECT_API_URL": "", mark: 1}
    result = tessera_json(*command(data), cwd=project, env=env)
    return SimpleNamespace(result=result, data=data, project=project, mark=mark)


@pytest.fixture(scope="session")
def multi(first, services):
    """Version 1 of "multi" is the first run's model. Version 2 is that, tuned for every task."""
    tessera_json_here(*command(first.data, name="multi"))
    tasks = [f"dalle.tasks.{task}=1" for task in TASKS]
    parent = first.result["stages"]["register"]["uri"]
    changes = [f"dalle.init={parent}", "dalle.model.width=128", "evaluate.task_samples=6", *tasks]
    arguments = command(first.data, *changes, "promote.when=always", name="multi")
    return SimpleNamespace(result=tessera_json_here(*arguments), arguments=arguments)


@pytest.fixture(scope="session")
def pair(images):
    """Made without servers. Version 1 of "pair" only draws, and the champion has every task."""
    from tests.in_process import InProcess

    tasks = [f"dalle.tasks.{task}=1" for task in TASKS]
    changes = [*tasks, "evaluate.task_samples=2", "sampling.guidance=2", "promote.when=always"]
    with pytest.MonkeyPatch.context() as patch:
        run = InProcess(patch).run
        return [run("smoke", images, "pair", [*BRIEF, *each]) for each in ([], changes)]


@pytest.fixture(scope="session")
def nights(tmp_path_factory):
    """A first model, a better one on changed data, the same again, and one that is ruined."""
    shop = Catalogue(tmp_path_factory.mktemp("nightly"), "nightly")
    start = shop.night()
    del shop.rows["0.png"]
    shop.rows["1.png"] = shop.rows["1.png"].replace("a ", "one ")
    shop.draw("2.png", 1002)  # One is overwritten, and one added.
    shop.draw("new.png", 1003)
    better = shop.night()
    shop.rows = dict(reversed(shop.rows.items()))
    same = shop.night()
    worse = shop.night("dalle.retrain.lr=300")
    return SimpleNamespace(night=shop.night, start=start, better=better, same=same, worse=worse)
