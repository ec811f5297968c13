"""The settings that made a model, as far as they can be traced, and those in which some differ."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from models.config import LossConfig, SamplingConfig
from tasks.artifacts.keys import from_json
from tasks.artifacts.kinds import source
from tasks.artifacts.lineage import ancestry, shards_of
from tasks.artifacts.stored_models import StoredModel
from tasks.data.config import DataConfig
from tasks.stages.curate.config import CurateConfig
from tasks.stages.train_dalle.config import DalleSettings
from tasks.training.config import TrainConfig

UNKNOWN = "unknown"


def differences(models: Sequence[StoredModel]) -> dict[str, list[Any]]:
    """List each model's value of every setting in which two of them are known to differ."""
    settings = [dict(_flat(_settings_of(each))) for each in models]
    found = {}
    for key in sorted(set().union(*settings)):
        known = [each[key] for each in settings if key in each]
        if any(value != known[0] for value in known):
            found[key] = [each.get(key, UNKNOWN) for each in settings]
    return found


def _settings_of(model: StoredModel) -> dict[str, Any]:
    """Collect a model's settings. Each group's class fills in the defaults that are not stored."""
    spec = model.spec
    found: dict[str, Any] = {"data": {}, "vae": {}, "dalle": {"text": {}}}
    own, *parents = ancestry(model.uri)
    if own.dalle:
        found["dalle"] = asdict(from_json(DalleSettings, own.dalle.settings))
        found["dalle"]["init"] = parents[0].model if parents else None
        found["seed"] = own.dalle.settings["seed"]
        tokenizer = source(own.dalle, "tokenizer")
        trained = source(own.dalle, "vae")
        found["dalle"]["text"] = dict(tokenizer.settings) if tokenizer else {}
        if trained and "train" in trained.settings:  # One that was reused has none.
            found["vae"]["train"] = asdict(from_json(TrainConfig, trained.settings["train"]))
            found["vae"]["loss"] = asdict(from_json(LossConfig, trained.settings.get("loss", {})))
    if shards := shards_of(model.uri):
        found["data"] = asdict(from_json(DataConfig, shards.details["config"]))
        found["curate"] = asdict(from_json(CurateConfig, shards.details.get("curate", {})))
        found["training images"] = shards.metrics["num_train"]
        found["digest of the data"] = shards.inputs["captions"][:8]
    found["data"] |= model.policy.as_settings()
    found["vae"]["model"] = asdict(spec.autoencoder.config)
    found["dalle"]["model"] = asdict(spec.config)
    found["dalle"]["text"]["max_tokens"] = spec.max_text_tokens
    found["dalle"]["text"]["encoder"] = spec.text_encoder and spec.text_encoder["name"]
    found["sampling"] = asdict(SamplingConfig(**model.sampling))
    return json.loads(json.dumps(found))  # Lists for tuples.


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        nested = isinstance(value, Mapping)
        yield from _flat(value, f"{prefix}{name}.") if nested else [(prefix + name, value)]
