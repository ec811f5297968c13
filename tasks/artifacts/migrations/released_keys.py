"""The settings that formats 1 and 2 put in a key even at their defaults.

Keys still include them, so that stored outputs are found. A new setting does not belong here.
"""

from typing import Any

from models.io.migrations import ALWAYS_STATED

_ALWAYS_KEYED = {
    **ALWAYS_STATED,
    "ImagePolicy": "size channels fit background",
    "CurateConfig": "captioner caption_prompt caption_mode caption_tokens near_duplicates "
    "blank min_side max_aspect drop_least_similar similarity_model drop_paths"
    " drop_captions",
    "VaeSettings": "reuse model train",
    "LossConfig": "perceptual_weight adversarial_weight adversarial_start enlarge",
    "TrainConfig": "steps epochs hours batch_size lr warmup_steps decay final_lr_fraction "
    "optimizer beta1 beta2 epsilon weight_decay clip_norm precision "
    "eval_every eval_samples",
    "DalleSettings": "tasks model text train caption_dropout text_loss_weight",
    "TaskWeights": "text_to_image image_to_text super_resolution edges_to_image",
    "GeneratorConfig": "width num_layers num_heads mlp_width embed_dropout attention_dropout "
    "residual_dropout sandwich_norm z_loss",
    "TextConfig": "tokenizer vocab_size max_tokens",
    "LoraConfig": "rank alpha",
    "RetrainConfig": "length lr",
    "EvaluateConfig": "prompts samples_per_prompt max_samples task_samples",
    "PromoteConfig": "when min_caption_gain min_psnr max_image_loss max_frechet_distance "
    "min_clip_score margin min_samples max_shrink max_growth max_removed "
    "max_recaptioned max_reject_rise accept_data_change",
}
_OF_EVERY_GENERATOR = {
    "embed_dropout": 0,
    "attention_dropout": 0,
    "residual_dropout": 0,
    "sandwich_norm": False,
    "z_loss": 0,
}


def always_keyed(cls: type) -> dict[str, Any]:
    """Return those of a class, each with the value to use if the class no longer has it."""
    names = " ".join(_ALWAYS_KEYED.get(each.__name__, "") for each in cls.__mro__).split()
    return {name: _OF_EVERY_GENERATOR.get(name) for name in names}
