"""Does `subject` choose a better checkpoint than the first and the last?

    python -m benchmarks.published.subjects TWEMOJI FOLDER [SUBJECT]... [KEY=VALUE]...

A small klein is pretrained on 40 emoji, and tuned on five images of another emoji, which have only
two of the six backgrounds. Each checkpoint then draws that emoji on all six, from other seeds than
those it was chosen on. The judge is a ResNet-50, which has no part in the choice. Its figure is the
kernel distance from further images of the emoji on the background that was asked for.
"""

import json
import sys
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

SUBJECTS = ("fox face", "panda face", "penguin", "octopus", "lady beetle", "frog face")
"""No setting of the choice or of this benchmark was tried on these before they were measured."""
_TRIGGER = "sks animal"
_SEEN = ("white", "white", "white", "green", "green")
_NUM_FURTHER = 24
_NUM_DRAWN = 6
_JUDGES_SEED = 5000
_JUDGES_SIZE = 128
_NEW_SCENES = [SCENE.replace("{colour}", each) for each in BACKGROUNDS if each not in _SEEN]
_SETTINGS = [
    f"data={{image_size: {SIZE}, fit: crop, trigger: {_TRIGGER}}}",
    f"choose.scenes={json.dumps(_NEW_SCENES)}",
    "dalle.text.max_tokens=10",
    "dalle.train={lr: 2.0e-3, precision: fp32, eval_every: 100000}",
    "evaluate={num_prompts: 1, batch_size: 16}",
    "sampling={steps: 20, guidance: 2}",
]


class Judge:
    def __init__(self) -> None:
        self._model = transformers.ResNetModel.from_pretrained("microsoft/resnet-50").eval()

    @torch.no_grad()
    def __call__(self, images: Sequence[Image.Image]) -> np.ndarray:
        pixels = torch.from_numpy(np.array(images)).movedim(-1, 1) / 255
        pixels = (F.interpolate(pixels, _JUDGES_SIZE, mode="bicubic") - 0.45) / 0.225
        vectors = F.normalize(self._model(pixels).pooler_output.flatten(1))
        return (vectors * vectors.shape[1] ** 0.5).numpy()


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

    def distance(model: Manifest) -> float:
        bundle = load_bundle(model.uri)
        distances = []
        for colour, real in further.items():
            prompt = SCENE.format(_TRIGGER, colour=colour)
            drawn = bundle.generate(prompt, _NUM_DRAWN, seed=_JUDGES_SEED)
            distances.append(kernel_distance(judge(drawn), real))
        return round(float(np.mean(distances)), 3)

    stages = result["stages"]
    candidates = candidates_of(Manifest.load(stages["train_dalle"]["uri"]))
    steps = {
        "first": min(candidates),
        "chosen": stages["choose"]["metrics"]["chosen_step"],
        "last": max(candidates),
    }
    distances = {step: distance(candidates[step]) for step in set(steps.values())}
    found = {which: {"step": step, "distance": distances[step]} for which, step in steps.items()}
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
