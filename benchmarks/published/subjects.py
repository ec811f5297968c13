"""Does `subject` choose a better checkpoint than the first and the last?

    python -m benchmarks.published.subjects TWEMOJI FOLDER [SUBJECT]... [KEY=VALUE]...

A small klein is pretrained on 40 emoji, and tuned on five images of another emoji, which have only
two of the six backgrounds. Each checkpoint then draws that emoji on all six, from other seeds than
those it was chosen on. The judge is a ResNet-50, which has no part in the choice. Its figure is the
kernel distance from further images of the emoji on the background that was asked for. That is taken
on the features of all its stages, since the last alone hardly sees a background's colour.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from benchmarks.published.subject_base import BACKGROUNDS, SCENE, SIZE, pose, pretrain, read_emoji
from flows.pipeline import pipeline
from infra.services.embedded import prefect_api
from infra.storage.manifest import Manifest
from tasks import load_bundle
from tasks.evaluation.metrics.distances import kernel_distance
from tasks.stages.train_dalle.candidates import candidates_of

SUBJECTS = ("panda face", "penguin", "octopus", "lady beetle", "frog face")
"""The rule of the choice and this benchmark were worked out on others: crab, owl and fox face."""
_TRIGGER = "Q"
"""One token, as the names are that the base knows. Its text encoder makes no sense of more."""
_SEEN = ("white", "white", "white", "green", "green")
_NUM_FURTHER = 24
_NUM_DRAWN = 6
_JUDGES_SEED = 5000
_JUDGES_SIZE = 128
_NEW_SCENES = [SCENE.replace("{colour}", each) for each in BACKGROUNDS if each not in _SEEN]
_SETTINGS = [
    f"data={{image_size: {SIZE}, fit: crop, trigger: {_TRIGGER}}}",
    f"choose.scenes={json.dumps(_NEW_SCENES)}",
    "choose.subject_class=animal",
    "dalle.text.max_tokens=10",
    "dalle.train={batch_size: 5, epochs: null, steps: 1500}",
    "dalle.train={lr: 2.0e-3, precision: fp32, eval_every: 100000}",
    "evaluate={num_prompts: 1, batch_size: 16}",
    "sampling={steps: 20, guidance: 2}",
]


class Judge:
    def __init__(self) -> None:
        self._model = transformers.ResNetModel.from_pretrained("microsoft/resnet-50").eval()

    @torch.no_grad()
    def __call__(self, images: Sequence[Image.Image]) -> dict[str, np.ndarray]:
        """Return the images' features, with a mean square of 1, by the stages that they are of."""
        pixels = torch.from_numpy(np.array(images)).movedim(-1, 1) / 255
        pixels = (F.interpolate(pixels, _JUDGES_SIZE, mode="bicubic") - 0.45) / 0.225
        maps = self._model(pixels, output_hidden_states=True).hidden_states
        stages = [F.normalize(each.mean((2, 3))) for each in maps]
        found = {"all stages": F.normalize(torch.cat(stages, 1)), "last stage": stages[-1]}
        return {name: (each * each.shape[1] ** 0.5).numpy() for name, each in found.items()}


def measure(
    name: str, emoji: Path, base: Path, judge: Judge, changes: Sequence[str]
) -> dict[str, Any]:
    """Tune the base on one subject, and judge its first, its chosen and its last checkpoint."""
    rng = np.random.default_rng(1)
    folder = base.parent / name.replace(" ", "-")
    folder.mkdir(exist_ok=True)
    for number, colour in enumerate(_SEEN):
        image = pose(emoji, colour, rng)
        if not (path := folder / f"{number}.png").exists():
            image.save(path)
    settings = [f"dalle.init=hf:{base}", *_SETTINGS, *changes]
    result = pipeline("subject", str(folder), folder.name, settings, until="choose")

    further = {
        colour: judge([pose(emoji, colour, rng) for _ in range(_NUM_FURTHER)])
        for colour in BACKGROUNDS
    }

    def distances_of(model: Manifest) -> dict[str, float]:
        bundle = load_bundle(model.uri)
        found = defaultdict(list)
        for colour, real in further.items():
            prompt = SCENE.format(_TRIGGER, colour=colour)
            drawn = judge(bundle.generate(prompt, _NUM_DRAWN, seed=_JUDGES_SEED))
            for stages in real:
                found[stages].append(kernel_distance(drawn[stages], real[stages]))
        return {stages: round(float(np.mean(each)), 3) for stages, each in found.items()}

    stages = result["stages"]
    candidates = candidates_of(Manifest.load(stages["train_dalle"]["uri"]))
    steps = {
        "first": min(candidates),
        "chosen": stages["choose"]["metrics"]["chosen_step"],
        "last": max(candidates),
    }
    distances = {step: distances_of(candidates[step]) for step in set(steps.values())}
    found = {which: {"step": step} | distances[step] for which, step in steps.items()}
    return found | {key: result["choice"][key] for key in ("length", "reason", "report")}


def main(source: str, folder: str, *arguments: str) -> None:
    changes = [each for each in arguments if "=" in each]
    names = [each for each in arguments if "=" not in each] or SUBJECTS
    emoji = read_emoji(Path(source))
    judge = Judge()
    with prefect_api():
        base = pretrain(Path(source), Path(folder).absolute())
        for name in names:
            print(json.dumps({name: measure(name, emoji[name], base, judge, changes)}), flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
