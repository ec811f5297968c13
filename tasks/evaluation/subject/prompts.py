"""The fixed prompts on which every checkpoint is measured."""

import itertools
from collections import Counter
from dataclasses import dataclass

import pyarrow.compute as pc

from tasks.data.shards import ShardSet
from tasks.evaluation.held_out.matching import entries
from tasks.evaluation.subject.config import SUBJECT, ChooseConfig

_NUM_CAPTIONS = 2
_NUM_UNTRIGGERED = 2
_SHARDS_READ = 4
_WORDS_OF_A_CAPTION = 12
_UNRELATED = ("a portrait of a woman", "a bowl of fruit on a table")


@dataclass(frozen=True)
class Prompts:
    scenes: list[str]
    """The subject, somewhere new."""
    captions: list[str]
    """Training captions, for which a model that has memorised gives its images back."""
    untriggered: list[str]
    """Prompts that should go on drawing what the base drew."""
    scene_texts: list[str]
    """The scenes with the subject's class in place of a trigger, which no judge knows."""

    @classmethod
    def of(cls, shards: ShardSet, config: ChooseConfig) -> "Prompts":
        trigger = shards.manifest.details["config"].get("trigger")
        kind = config.class_of(trigger)
        captions = _commonest_captions(shards)
        shortened = [" ".join(each.split()[:_WORDS_OF_A_CAPTION]).rstrip(".,") for each in captions]
        subjects = itertools.cycle([trigger] if trigger else shortened)
        scenes = [each.replace(SUBJECT, next(subjects)) for each in config.scenes]
        scene_texts = [each.replace(SUBJECT, kind or "something") for each in config.scenes]
        untriggered = scene_texts[:_NUM_UNTRIGGERED] if kind else list(_UNRELATED)
        return cls(scenes, captions, untriggered, scene_texts)

    @property
    def all(self) -> list[str]:
        return [*self.scenes, *self.captions, *self.untriggered]

    @property
    def num_triggered(self) -> int:
        """How many of the first prompts ask for the subject."""
        return len(self.scenes) + len(self.captions)


def _commonest_captions(shards: ShardSet) -> list[str]:
    count = min(_SHARDS_READ, len(shards.shards("train")))
    names = [f"train/{number:05}.parquet" for number in range(count)]
    rows = entries(shards.manifest, pc.scalar(True), names)
    counts = Counter(each.captions[0] for each in rows)
    ranked = sorted(counts, key=lambda caption: (-counts[caption], caption))
    return list(itertools.islice(itertools.cycle(ranked), _NUM_CAPTIONS))  # A lone one, twice.
