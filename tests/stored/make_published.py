"""`python -m tests.stored.make_published NAME` keeps a workspace as NAME.tar.xz.

It holds small published models of every kind, the source images, and a `TESSERA_HOME` with models
that build on them. Never make an old one again.
"""

import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from benchmarks.published import stand_ins
from tasks import load_bundle
from tests.in_process import InProcess
from tests.published.hub import serving
from tests.stored.make_home import PROMPT, place_of, write_images

_BRIEF = [
    "data.eval_fraction=0.3",
    "dalle.train={steps: 4, batch_size: 4, lr: 0.02, patience: null, precision: fp32}",
    "evaluate={samples_per_prompt: 1, prompts: [a red circle], task_samples: 2}",
    "promote={min_samples: 4, min_caption_gain: null}",
]
_OWN = [*_BRIEF, "data.image_size=16", "dalle.model={width: 16, num_layers: 1, num_heads: 1}"]
_NIGHTLY = ["dalle.init=champion", "dalle.retrain={start: 'hf:org/janus', length: 1}"]
RUNS = {
    "janus": ("finetune", [*_BRIEF, "dalle.init=hf:org/janus"]),
    "nightly": ("finetune", [*_BRIEF, *_NIGHTLY]),
    "child": ("finetune", [*_BRIEF, "dalle.init=models:/janus/1"]),
    "janus-codes": ("smoke", [*_OWN, "vae.reuse=hf:org/janus"]),
    "every-kind": (
        "smoke",
        [
            *_OWN,
            "vae.reuse=hf:org/vq",
            "dalle.text.encoder=org/siglip",
            "evaluate.features=org/dino",
            "evaluate.feature_size=16",
            "evaluate.clip=org/siglip",
            "curate.similarity_model=org/siglip",
            "curate.drop_least_similar=0.05",
        ],
    ),
    "parent": ("smoke", [*_OWN, "vae.train.steps=2", "vae.min_code_usage=0"]),
    "padded": ("smoke", [*_OWN, "dalle.init=models:/parent/1", "data.fit=pad"]),
}
"""The recipe and the overrides of each run, by the name of its model."""


def run(pipeline, place, name, *changes, **options):
    recipe, overrides = RUNS[name]
    return pipeline.run(recipe, place / "images", name, [*overrides, *changes], **options)


def publish(hub, place):
    for folder in sorted((place / "models").iterdir()):
        hub.publish(f"org/{folder.name}", folder)


def coarse(model):
    """Weights with three values, which compress well."""
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.data = torch.randint_like(weight, -1, 2) * weight[0].numel() ** -0.5
    return model


def _save_models(folder):
    janus = coarse(stand_ins.random_janus(stand_ins.janus_config()))
    janus.model.vqmodel.quantize.embedding.weight.data *= torch.linspace(0.2, 5, 64)[:, None]
    stand_ins.save_janus(janus, folder / "janus")
    coarse(stand_ins.random_vq_model()).save_pretrained(folder / "vq")
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = sizes | {"intermediate_size": 16, "image_size": 16, "patch_size": 8}
    text = sizes | {"intermediate_size": 16, "vocab_size": 512, "max_position_embeddings": 12}
    siglip = transformers.SiglipConfig(text_config=text, vision_config=vision)
    coarse(transformers.SiglipModel(siglip)).save_pretrained(folder / "siglip")
    transformers.AutoTokenizer.from_pretrained(folder / "janus").save_pretrained(folder / "siglip")
    dino = transformers.Dinov2Config(**sizes, image_size=16, patch_size=8)
    coarse(transformers.Dinov2Model(dino)).save_pretrained(folder / "dino")
    for name in ("siglip", "dino"):
        scaling = '{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}'
        (folder / name / "preprocessor_config.json").write_text(scaling)
    for model in folder.iterdir():
        (model / "README.md").write_text("---\nlicense: apache-2.0\n---\n# A model\n")


def main(name):
    place = place_of(name)
    write_images(place / "images")
    _save_models(place / "models")
    with pytest.MonkeyPatch.context() as patch, serving(patch, place / "hub-cache") as hub:
        patch.setenv("TESSERA_HOME", str(place / "home"))
        publish(hub, place)
        pipeline = InProcess(patch)
        for model in RUNS:
            bundle = load_bundle(run(pipeline, place, model)["model"], "cpu")
            np.save(place / f"{model}.npy", np.stack(bundle.generate(PROMPT, 2)))
    for scratch in ("hub-cache", "home/cache", "home/locks", "home/storage/jobs"):
        shutil.rmtree(place / scratch, ignore_errors=True)
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz"), "w:xz") as archive:
        archive.add(place, ".")
    shutil.rmtree(place)


if __name__ == "__main__":
    main(sys.argv[1])
