"""A key that changes makes every user train again, so these may change only on purpose."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pytest

from flows.config import RunConfig, load_config, settings
from infra.storage.manifest import digest, stage_key
from models.generators import FAMILIES, family_named
from tasks.artifacts.keys import UNKEYED, from_json, keyed


def keys(*overrides):
    run = load_config("smoke", overrides=overrides)
    parts = {"vae": run.vae, "dalle": run.dalle, "evaluate": run.evaluate, "image": run.data.policy}
    return {name: digest(keyed(part)) for name, part in parts.items()}


def test_keys_are_pinned():
    assert stage_key("vae", 1, {"pixels": "abc"}, {"seed": 0}) == "9f1d44cc1b3016a79dce1ecf"
    assert keys() == {
        "vae": "ad8cb3ea256117ca99b3ec9d",
        "dalle": "c985216c6ff1af7a7ef68870",
        "evaluate": "6278b0c2f10ed72e946bef02",
        "image": "e7d70a5804a885f1510dd552",
    }


@pytest.mark.parametrize(
    ("override", "changed"),
    [
        ("vae.train.lr=0.1", {"vae"}),
        ("dalle.tasks.image_to_text=1", {"dalle"}),
        ("dalle.train.optimizer=muon", {"dalle"}),
        ("data.fit=pad", {"image"}),
        ("data.image_width=64", {"image"}),
        ("dalle.tasks.text_to_image=1", set()),
        ("dalle.train.microbatch_size=2", set()),
        ("dalle.train.activation_checkpointing=true", set()),
        ("vae.train.checkpoint_every=3", set()),
    ],
)
def test_only_what_changes_a_result_changes_its_key(override, changed):
    assert {name for name, key in keys(override).items() if key != keys()[name]} == changed


@dataclass(frozen=True)
class Lora:
    rank: int = 8
    log_every: int = field(default=1, metadata=UNKEYED)


@dataclass(frozen=True)
class Grown:
    lr: float = 1.0
    nested: Lora = field(default_factory=Lora)
    optional: Lora | None = None
    several: tuple[Lora, ...] = ()


@pytest.mark.parametrize(
    ("override", "added"),
    [
        ("lr=1", {}),
        ("nested.log_every=5", {}),
        ("nested.rank=4", {"nested": {"rank": 4}}),
        ("lr=2", {"lr": 2}),
        ("optional.rank=8", {"optional": {}}),
        ("several=[{rank: 2}]", {"several": [{"rank": 2}]}),
    ],
)
def test_a_nested_or_optional_setting_can_be_added_without_changing_old_keys(override, added):
    grown = settings.build(Grown, {}, [override])
    assert keyed(grown) == added
    assert from_json(Grown, json.loads(json.dumps(asdict(grown)))) == grown


def test_no_default_changes():
    """A key leaves out a setting at its default, so a new default would find another's results."""
    now = RunConfig().model_dump(mode="json")
    now |= {name: asdict(family_named(name).config_class()) for name in FAMILIES}

    def assert_kept(before, after, place):
        if isinstance(before, dict):
            for name, value in before.items():
                assert_kept(value, after[name], f"{place}.{name}")
        else:
            assert json.loads(json.dumps(after)) == before, place

    assert_kept(json.loads(Path(__file__).with_name("defaults.json").read_text()), now, "")
