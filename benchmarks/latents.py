"""The compute of `tessera latents` against a plain one-at-a-time `transformers` loop.

The encoders are t5-small and a small random CLIP. Both sides start from text and end with float16
arrays, with their models loaded.
"""

import functools
import random
import re
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.turns import rates, report, timed
from models.layers.onednn import fastest_matmuls
from tasks.precompute.config import LatentsConfig
from tasks.precompute.latents import LatentsPlan, LatentsWorker

_T5 = "google-t5/t5-small"
_NUM_CAPTIONS = {"loop": 12, "ours": 64, "ours, with zero_padding": 384}
_WORDS = re.findall(r"\w+", "a man with two dogs rides his red bicycle past the old train station")
_ROUNDS = 3


def save_small_clip(folder: str) -> None:
    """Save a random CLIP with T5's tokenizer, which makes about as many tokens as CLIP's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(_T5)
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
    config = transformers.CLIPTextConfig(**sizes, **ids)  # type: ignore[arg-type]
    transformers.CLIPTextModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def plain_loop(clip_folder: str) -> Callable[[list[str]], dict[str, np.ndarray]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(_T5)
    t5 = transformers.T5EncoderModel.from_pretrained(_T5)
    clip = transformers.CLIPTextModel.from_pretrained(clip_folder)
    options: dict[str, Any] = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}

    @fastest_matmuls()
    @torch.inference_mode()
    def encode(captions: list[str]) -> dict[str, np.ndarray]:
        rows = []
        for caption in captions:
            states = t5(**tokenizer(caption, max_length=512, **options)).last_hidden_state
            text = clip(**tokenizer(caption, max_length=77, **options), output_hidden_states=True)
            rows.append([each.half() for each in (states, text.hidden_states[-2], text[1])])
        names = "T5_LATENTS", "CLIP_LATENTS", "CLIP_POOLED_TEXT"
        return {name: torch.cat([row[n] for row in rows]).numpy() for n, name in enumerate(names)}

    return encode


def ours(clip_folder: str, zero_padding: bool) -> Callable[[list[str]], dict[str, np.ndarray]]:
    config = LatentsConfig(t5=_T5, clip=clip_folder, zero_padding=zero_padding)
    worker = LatentsWorker(LatentsPlan.of(config))
    return lambda captions: worker.encode(captions)[0]


def measure() -> dict[str, Any]:
    uniforms = random.Random(0)
    # COCO's captions have eleven words on average.
    captions = [
        " ".join(uniforms.choices(_WORDS, k=uniforms.randint(5, 17)))
        for _ in range(max(_NUM_CAPTIONS.values()))
    ]

    def turn(name: str) -> float:
        return _NUM_CAPTIONS[name] / timed(lambda: ways[name](captions[: _NUM_CAPTIONS[name]]))

    with tempfile.TemporaryDirectory() as clip:
        save_small_clip(clip)
        ways = {"loop": plain_loop(clip), "ours": ours(clip, False)}
        ways["ours, with zero_padding"] = ours(clip, True)
        wanted = ways["loop"](captions[:8])
        got = ways["ours"](captions[:8])
        found = rates({name: functools.partial(turn, name) for name in ways}, _ROUNDS)
    steps = (np.abs(got[k] - v) / np.spacing(np.abs(v).max()) for k, v in wanted.items())
    difference = {"largest_difference_in_float16_steps": max(float(each.max()) for each in steps)}
    return report(found, "loop", "captions a second") | difference
