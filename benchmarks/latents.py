"""The compute of `tessera latents` against a plain one-at-a-time `transformers` loop.

    python -m benchmarks.latents CAPTIONS_JSONL

The encoders are t5-small and a small random CLIP. Both sides start from text and end with float16
arrays, on all cores, with their models loaded. They take turns, and the best of three counts.
"""

import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from tasks.precompute.config import LatentsConfig
from tasks.precompute.latents import LatentsPlan, LatentsWorker

_T5 = "google-t5/t5-small"
_NUM_CAPTIONS = {"plain": 24, "default": 96, "zero_padding": 768}  # A few seconds of each.
_ROUNDS = 3


def save_small_clip(folder: str) -> None:
    """With T5's tokenizer, which makes about as many tokens of a caption as CLIP's does."""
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


def measure(manifest: str) -> dict[str, Any]:
    lines = Path(manifest).read_text(encoding="utf-8").splitlines()
    captions = [json.loads(line)["caption"] for line in lines]
    captions = random.Random(0).choices(captions, k=max(_NUM_CAPTIONS.values()))
    with tempfile.TemporaryDirectory() as clip:
        save_small_clip(clip)
        ways = {"plain": plain_loop(clip), "default": ours(clip, False)}
        ways["zero_padding"] = ours(clip, True)
        rates = dict.fromkeys(ways, 0.0)
        for name, encode in list(ways.items()) * _ROUNDS:
            started = time.perf_counter()
            encode(captions[: _NUM_CAPTIONS[name]])
            rates[name] = max(rates[name], _NUM_CAPTIONS[name] / (time.perf_counter() - started))
        wanted, found = ways["plain"](captions[:8]), ways["default"](captions[:8])
    steps = (np.abs(found[k] - v) / np.spacing(np.abs(v).max()) for k, v in wanted.items())
    tokens = transformers.AutoTokenizer.from_pretrained(_T5)(captions)["input_ids"]
    return {
        "mean_tokens": round(sum(map(len, tokens)) / len(tokens), 1),
        "captions_per_second": {name: round(rate, 1) for name, rate in rates.items()},
        "speed_up": {name: round(rate / rates["plain"], 1) for name, rate in rates.items()},
        "largest_difference_in_float16_steps": max(float(each.max()) for each in steps),
    }


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(json.dumps(measure(sys.argv[1]), indent=1))
