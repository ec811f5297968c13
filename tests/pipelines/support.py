"""Settings that take the recipe `subject` through every stage in seconds, with no download."""

import torch
import transformers

from tests.published.test_text_encoders import CONFIGS

TRIGGER = "sks dog"


def save_judges(folder, base):
    """Save a DINOv2 and a SigLIP with random weights. The second takes the base's tokenizer."""
    torch.manual_seed(0)
    siglip = transformers.SiglipModel(transformers.SiglipConfig(**CONFIGS["siglip"][1]))
    siglip.save_pretrained(folder / "siglip")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base / "tokenizer")
    tokenizer.save_pretrained(folder / "siglip")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 56}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(folder / "dino")
    for name in ("siglip", "dino"):
        scaling = '{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}'
        (folder / name / "preprocessor_config.json").write_text(scaling)
    return folder


def brief_subject(base, judges):
    return [
        *(f"dalle.init=hf:{base}", f"data.trigger={TRIGGER}", "data.image_size=32"),
        *("dalle.text.max_tokens=48", "dalle.lora={rank: 2, checkpoints: 3}", "sampling.steps=2"),
        "dalle.train={epochs: 2, lr: 1.0e-2, checkpoint_every: 2, precision: fp32}",
        *(f"choose.features={judges / 'dino'}", f"choose.clip={judges / 'siglip'}"),
        *("choose.seeds=1", "evaluate={samples_per_prompt: 1, batch_size: 8}"),
        "promote.allow_junk=true",
    ]
