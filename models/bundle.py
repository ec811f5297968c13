"""The bundle: a VAE, a transformer, a text tokenizer and the image settings, as data only."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from .config import ModelError, SamplingConfig, TransformerConfig, VaeConfig, check_bundle_format
from .sampling import Draw, Sampler
from .sequences import Example, Vocabulary
from .text import TextTokenizer
from .transformer import Transformer
from .vae import Vae
from .weights import Locate, StoredTensors

BATCH_SIZE = 32


class Bundle:
    """A trained model, ready to use. `Bundle.load` opens one."""

    def __init__(
        self,
        vae: Vae,
        sampler: Sampler,
        tokenizer: TextTokenizer,
        sampling: SamplingConfig,
        autocast: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        self._vae, self._sampler, self._tokenizer = vae, sampler, tokenizer
        self._sampling, self._autocast = sampling, autocast

    @classmethod
    def load(cls, folder: str | Path, device: str = "auto") -> "Bundle":
        """Open the bundle in a local folder, checking every file against its hash."""
        locate, contents = checked_folder(Path(folder))
        return open_bundle(locate, SamplingConfig(**contents["sampling"]), device)

    def generate(
        self,
        prompts: str | Sequence[str],
        n: int = 1,
        *,
        seed: int = 0,
        guidance: float | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        batch_size: int = BATCH_SIZE,
    ) -> list[Image.Image]:
        """Draw `n` pictures for each prompt, those of the first prompt first.

        A picture depends on its prompt, the seed and its number among the `n`. Sampling settings
        that are left out are those that the model was registered with.
        """
        if n < 1 or batch_size < 1:
            raise ModelError(f"n and batch_size must be at least 1, not {n} and {batch_size}.")
        prompts = [prompts] if isinstance(prompts, str) else prompts
        chosen = {"guidance": guidance, "temperature": temperature, "top_k": top_k, "top_p": top_p}
        changes: dict[str, Any] = {k: value for k, value in chosen.items() if value is not None}
        sampling = replace(self._sampling, **changes)
        texts = [text for text in self._tokenizer.encode(prompts) for _ in range(n)]
        draws = [(seed, index) for _ in prompts for index in range(n)]
        pictures: list[Image.Image] = []
        for start in range(0, len(draws), batch_size):
            part = slice(start, start + batch_size)
            pictures += map(_to_image, self._draw(texts[part], draws[part], sampling))
        return pictures

    @torch.no_grad()
    def _draw(
        self, texts: Sequence[Sequence[int]], draws: Sequence[Draw], sampling: SamplingConfig
    ) -> np.ndarray:
        with self._autocast():
            codes = self._sampler.images(
                [Example("text_to_image", t) for t in texts], draws, sampling
            )
        return self._vae.decode(codes.to(self._vae.to_latent.weight.device)).cpu().numpy()


def _to_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def checked_folder(folder: Path) -> tuple[Locate, dict[str, Any]]:
    """Locates the files in a bundle's folder, and gives the content of its `bundle.json`."""
    try:
        contents = json.loads((folder / "bundle.json").read_bytes())
    except FileNotFoundError:
        raise ModelError(f"{folder} is not a bundle: it has no bundle.json.") from None
    check_bundle_format(contents, str(folder))

    def locate(name: str) -> Path:
        try:
            with (folder / name).open("rb") as file:
                found = hashlib.file_digest(file, "sha256").hexdigest()
        except FileNotFoundError:
            raise ModelError(f"{folder / name} is missing. Copy the bundle again.") from None
        if found != contents["files"][name]["sha256"]:
            raise ModelError(f"{folder / name} is not the file that bundle.json names.")
        return folder / name

    return locate, contents


def open_bundle(locate: Locate, sampling: SamplingConfig, device: str = "auto") -> Bundle:
    where = choose_device(device)
    transformer = StoredTensors("transformer", locate).load_into(empty_transformer(locate), where)
    # Without bfloat16 in hardware, float32 is both faster and safer than emulating it.
    fast = where.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return Bundle(
        load_vae(locate, where),
        Sampler(transformer),
        load_tokenizer(locate),
        sampling,
        lambda: torch.autocast(where.type, torch.bfloat16, enabled=fast),
    )


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ModelError(f"The device {name!r} is not available here. Try auto or cpu.") from error


def read_description(name: str, locate: Locate) -> dict[str, Any]:
    return json.loads(locate(f"{name}.json").read_bytes())


def empty_vae(locate: Locate) -> Vae:
    description = read_description("vae", locate)
    with torch.device("meta"):
        return Vae(VaeConfig(**description["model"]), description["image"]["channels"])


def load_vae(locate: Locate, device: torch.device | str) -> Vae:
    return StoredTensors("vae", locate).load_into(empty_vae(locate), device)


def empty_transformer(locate: Locate) -> Transformer:
    description = read_description("transformer", locate)
    config = TransformerConfig(**description["model"])
    with torch.device("meta"):
        return Transformer(config, Vocabulary(**description["vocabulary"]))


def load_tokenizer(locate: Locate) -> TextTokenizer:
    max_tokens = read_description("transformer", locate)["max_text_tokens"]
    return TextTokenizer(locate("tokenizer.json").read_text("utf-8"), max_tokens)
