"""Does a Fashion-MNIST model draw the right class for prompts in words that it never saw?

    python -m benchmarks.paraphrases TRAIN_SOURCE test|development MODEL...

Settings are chosen on the development list alone. The two lists share no name for a garment.
"""

import json
import sys

import numpy as np
import torch

from benchmarks.classifier import Classifier, read_labelled
from infra import storage
from infra.images import ImagePolicy
from tasks import load_bundle
from tasks.artifacts.captions import words_of
from tasks.evaluation.metrics.task_metrics import pixels_of

# By a word of each class's caption. "Shirt" comes after "t-shirt", whose caption has that word too.
PROMPTS = {
    "test": {
        "t-shirt": ["tee", "graphic tee", "short-sleeved crew neck", "plain cotton tee"],
        "trouser": ["jeans", "pants", "slacks", "leggings"],
        "pullover": ["sweater", "jumper", "sweatshirt", "warm knitted sweater"],
        "dress": ["gown", "frock", "evening gown", "sundress"],
        "coat": ["jacket", "parka", "overcoat", "winter jacket"],
        "sandal": ["flip-flops", "strappy open-toed heels", "slides", "open summer footwear"],
        "shirt": ["blouse", "button-down", "flannel with buttons", "collared blouse"],
        "sneaker": ["trainers", "running shoe", "tennis shoe", "athletic shoe"],
        "bag": ["purse", "handbag", "tote", "satchel"],
        "boot": ["bootie", "chelsea booties", "leather booties", "heeled bootie"],
    },
    "development": {
        "t-shirt": ["tshirt", "v-neck with short sleeves"],
        "trouser": ["chinos", "joggers"],
        "pullover": ["hoodie", "turtleneck"],
        "dress": ["ballgown", "minidress"],
        "coat": ["anorak", "raincoat"],
        "sandal": ["espadrilles", "gladiators with straps"],
        "shirt": ["oxford with cuffs", "plaid overshirt"],
        "sneaker": ["plimsolls", "basketball kicks"],
        "bag": ["clutch", "briefcase"],
        "boot": ["wellingtons", "chukka"],
    },
}
_SAMPLES = 20  # For each prompt.


def measure(source: str, which: str, *models: str) -> dict[str, object]:
    judge = Classifier(*read_labelled(source, ImagePolicy(32), str(storage.home() / "storage")))
    left = list(judge.classes)
    wanted = dict[str, str]()
    for word, prompts in PROMPTS[which].items():
        left.remove(caption := next(each for each in left if word in each))
        wanted |= dict.fromkeys(prompts, caption)
    if seen := set(words_of(" ".join(wanted))) & set(words_of(" ".join(judge.classes))):
        raise ValueError(f"The training captions have the word {min(seen)}.")

    def agreement(model: str, classes: dict[str, str], count: int) -> dict[str, float]:
        bundle = load_bundle(model)
        found = {}
        for seed, (prompt, caption) in enumerate(classes.items()):
            drawn = pixels_of(bundle.generate(prompt, count, seed=seed))
            images = torch.from_numpy(np.stack(drawn))
            found[prompt] = judge.agreement(images, [caption] * count)
        return found

    results: dict[str, object] = {}
    for model in models:
        new = agreement(model, wanted, _SAMPLES)
        own = agreement(model, {each: each for each in judge.classes}, 100)
        results[model] = {
            "new_words": round(sum(new.values()) / len(new), 3),
            "training_captions": round(sum(own.values()) / len(own), 3),
            "mostly_wrong": [prompt for prompt, share in new.items() if share < 0.5],
        }
    return results


if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[2] not in PROMPTS:
        sys.exit(__doc__)
    print(json.dumps(measure(*sys.argv[1:]), indent=1))
