"""Running the jobs that measure some models on one subject."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from infra.storage.manifest import Manifest
from models.config import SamplingConfig
from tasks.artifacts.arrays import load_array
from tasks.artifacts.bundles import base_digest, content_digest, select, spec_of
from tasks.artifacts.keys import keyed
from tasks.artifacts.kinds import source
from tasks.data.shards import ShardSet
from tasks.evaluation.metrics.feature_extractors import pin_extractors
from tasks.evaluation.subject.config import ChooseConfig, ProbeSpec, ReadingsSpec
from tasks.evaluation.subject.measures import Readings, Scale
from tasks.evaluation.subject.prompts import Prompts
from tasks.jobs.launch import Context, run_job
from tasks.jobs.stored_text import text_for_job
from tasks.training.config import TrainConfig


class Contender(NamedTuple):
    label: str
    model: Manifest
    sampling: SamplingConfig


class Probed(NamedTuple):
    scale: Scale
    readings: list[Readings]
    """One for each contender."""
    probes: list[Manifest]
    """The samples of the base, and then of each contender."""
    output: Manifest
    """What the judges stored."""


@dataclass(frozen=True)
class Probing:
    context: Context
    trained: Manifest
    """The model whose data, shape and base the others are measured on."""
    train: TrainConfig
    config: ChooseConfig
    batch_size: int

    @functools.cached_property
    def prompts(self) -> Prompts:
        return Prompts.of(ShardSet(_source(self._tokens, "shards")), self.config)

    @functools.cached_property
    def shape(self) -> tuple[int, int]:
        return spec_of(self.trained.files).shapes[0]

    @property
    def num_held_out(self) -> int:
        return min(self.config.held_out_images, sum(self._tokens.details["shard_sizes"]["eval"]))

    def samples(self, contenders: Sequence[Contender], seeds: range) -> Probed:
        """Have the base and each model draw, and have the judges look at all that they drew."""
        prompts = self.prompts
        probes = self._probes(contenders, prompts.all, seeds, 0)
        extractors = pin_extractors(self.config.features, self.config.clip)
        settings: dict[str, Any] = {name: each.identity for name, each in extractors.items()}
        named = {f"probe-{number}": each for number, each in enumerate(probes)}
        with self.context.on_one_device_here() as here:
            job = here.job(
                ReadingsSpec(self.config, len(probes), len(prompts.all), prompts.scene_texts),
                {name: each.key for name, each in named.items()},
                settings | {"scenes": prompts.scene_texts},
                {name: each.uri for name, each in named.items()} | self._data,
            )
            output, _ = run_job(job, "Judging the samples", here)
        count = prompts.num_triggered
        readings = []
        judged = (np.array(load_array(output, name)) for name in ("likeness", "following"))
        for probe, likeness, following in zip(probes, *judged, strict=True):
            copies = np.reshape(load_array(probe, "copies"), likeness.shape)
            readings.append(Readings(likeness[:count], likeness[count:], following, copies[:count]))
        scale = Scale(readings[0], output.details["real_likeness"])
        return Probed(scale, readings[1:], probes, output)

    def losses(self, contenders: Sequence[Contender]) -> list[Manifest]:
        """Take the held-out losses of the base, and then of each model, all with the same noise."""
        return self._probes(contenders, [], range(0), self.num_held_out)

    @property
    def has_tuned_parent(self) -> bool:
        return bool(spec_of(_source(self.trained, "parent").files).lora)

    @functools.cached_property
    def _tokens(self) -> Manifest:
        return _source(self.trained, "tokens")

    @property
    def _data(self) -> dict[str, str]:
        return {"tokens": self._tokens.uri, "vae": _source(self.trained, "vae").uri}

    def _probes(
        self, contenders: Sequence[Contender], prompts: list[str], seeds: range, num_held_out: int
    ) -> list[Manifest]:
        """Each model has a job of its own, so a lost machine costs only one model's images."""
        base = Contender("the base", self.trained, contenders[0].sampling)
        height, width = self.shape
        probes = []
        for each in [base, *contenders]:
            files = select(each.model.files)
            steps = min(each.sampling.steps, self.config.max_steps)
            spec = ProbeSpec(
                self.train,
                replace(each.sampling, steps=steps),
                prompts,
                seeds.start,
                len(seeds),
                width,
                height,
                self.batch_size,
                num_held_out,
                is_untuned=each is base,
            )
            drawn = [prompts, [*seeds], height, width, keyed(spec.sampling)]
            text = text_for_job(spec_of(files), self.context.root, self._tokens, self.prompts.all)
            job = self.context.job(
                spec,
                inputs={
                    "model": base_digest(files) if spec.is_untuned else content_digest(files),
                    "tokens": self._tokens.key,
                },
                settings={"drawn": drawn} if prompts else {"held_out": num_held_out},
                sources={"model": each.model.uri, **self._data, **text},
            )
            doing = "Drawing with" if prompts else "Taking the held-out loss of"
            probes.append(run_job(job, f"{doing} {each.label}", self.context)[0])
        return probes


def _source(output: Manifest, name: str) -> Manifest:
    found = source(output, name)
    assert found, f"{output.uri} is in use, so its {name} are kept."
    return found
