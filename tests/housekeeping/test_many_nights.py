"""Night after night under a retention rule: storage stays bounded, and decisions stay right."""

import pytest

from infra import storage, tracking
from infra.tracking import registry
from tasks.artifacts.lineage import describe
from tasks.evaluation.held_out.training_history import history_of
from tasks.evaluation.promotion import decisions
from tasks.evaluation.promotion.record import Record
from tasks.maintenance.garbage import collect, delete_versions
from tasks.maintenance.retention import Retention
from tasks.maintenance.verification import verify
from tests.flows.catalogue import Catalogue
from tests.housekeeping.support import disk_bytes, ran

pytestmark = pytest.mark.slow

HASTY = ["promote.when=always", "dalle.retrain.length=0.05"]


def test_storage_is_bounded_and_later_nights_are_judged_as_if_nothing_were_gone(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("TESSERA_HOME", str(tmp_path / "home"))
    shop = Catalogue(tmp_path, "year")
    root = str(storage.home() / "catalogues")
    sizes = []
    num_weights = []
    for night in range(6):
        shop.draw(f"{night}.png", 1000 + night)  # The image of that name leaves the data.
        shop.night(*HASTY)
        removed = set(history_of("models:/year@champion", root).removed_image_ids.to_pylist())
        collect(root, 0, True, Retention(1))
        kept = [*storage.home().glob("artifacts/**/*"), *storage.home().glob("catalogues/**/*")]
        sizes.append(disk_bytes(kept))
        num_weights.append(len({f.stat().st_ino for f in kept if f.suffix == ".safetensors"}))
    assert [each.number for each in registry.versions("year")] == [6, 5]
    assert num_weights[2:] == [3] * 4  # Those two, and the VAE.
    # What still grows is the data, by an image and its indexes each night.
    assert (sizes[-1] - sizes[3]) / 2 < 0.1 * (sizes[1] - sizes[0])

    history = history_of("models:/year/6", root)
    assert (set(history.removed_image_ids.to_pylist()), history.unknown) == (removed, set())
    assert removed and all(each.tar.read() for each in history.removed_images)
    lineage = describe("models:/year/6")
    assert lineage["parents"] == [f"models:/year/{number}" for number in range(5, 0, -1)]
    assert lineage["deleted"] == lineage["parents"][1:]
    assert ran(shop.night(*HASTY)) == []

    # A version that is ruined is held back, and still counts as a try when it has been deleted.
    ruined = shop.night("dalle.retrain.lr=300")
    assert not ruined["promoted"] and "it is worse" in ruined["reason"]
    tracking.client().delete_model_version("year", "7")
    assert Record.of(registry.resolve("models:/year/6")).num_tries == 2
    better = shop.night()
    assert better["promoted"] and "it is better" in better["reason"]

    # The same run makes the same weights again, and the rollback still stands against them.
    decisions.roll_back("year")
    delete_versions([better["model"]])
    again = shop.night("promote.when=always")
    assert again["model"] == "models:/year/9"
    assert "descends from models:/year/8, which a person rolled back" in again["reason"]
    assert verify(root)["damaged"] == []
