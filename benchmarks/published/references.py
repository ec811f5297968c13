"""What `transformers` and `diffusers` themselves make of an image or a prompt."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def janus_inputs(processor: Any, prompts: Sequence[str]) -> Any:
    chats = [[{"role": "user", "content": [{"type": "text", "text": each}]}] for each in prompts]
    texts = [processor.apply_chat_template(chat, add_generation_prompt=True) for chat in chats]
    return processor(text=texts, generation_mode="image", padding=True, return_tensors="pt")


@torch.inference_mode()
def janus_draws(
    model: Any, processor: Any, prompts: Sequence[str], guidance: float, greedy: bool = True
) -> Tensor:
    """Draw [prompts, cells] codes."""
    settings = model.generation_config
    settings.update(guidance_scale=guidance, do_sample=not greedy, top_k=None)
    inputs = janus_inputs(processor, prompts).to(model.device)
    return model.generate(**inputs, generation_mode="image", generation_config=settings)


@torch.inference_mode()
def janus_codes(model: Any, processor: Any, images: np.ndarray) -> Tensor:
    """Return [images, cells] codes by DeepSeek's rule: the nearest once both have length 1.

    The library's own `encode` leaves out that normalisation.
    """
    pixels = processor.image_processor(list(images), return_tensors="pt")["pixel_values"]
    vq = model.model.vqmodel
    latents = vq.quant_conv(vq.encoder(pixels)).flatten(2).mT
    codebook = vq.quantize.embedding.weight
    latents = latents / latents.norm(dim=-1, keepdim=True)
    codebook = codebook / codebook.norm(dim=-1, keepdim=True)
    return torch.cdist(latents.double(), codebook.double()[None]).argmin(-1)


@torch.inference_mode()
def janus_pixels(model: Any, processor: Any, codes: Tensor) -> np.ndarray:
    signal = model.decode_image_tokens(codes).float()
    found = processor.postprocess(
        list(signal.movedim(-1, 1).numpy()), return_tensors="PIL.Image.Image"
    )
    return np.stack(found["pixel_values"])


@torch.inference_mode()
def vq_round_trip(model: Any, images: np.ndarray, black: int) -> tuple[Tensor, np.ndarray]:
    """Make codes and pixels as the pipelines of aMUSEd (`black` is 0) and Kandinsky (-1) do."""
    from diffusers.image_processor import VaeImageProcessor

    processor = VaeImageProcessor(do_resize=False, do_normalize=black < 0)
    latents = model.encode(processor.preprocess(images.astype(np.float32) / 255)).latents
    vectors, _, (_, _, codes) = model.quantize(latents)
    codes = codes.view(len(images), *latents.shape[2:])
    given = codes if model.config.lookup_from_codebook else vectors
    shape = (*codes.shape, latents.shape[1])
    signal = model.decode(given, force_not_quantize=True, shape=shape).sample.clamp(black, 1)
    return codes, np.stack(processor.postprocess(signal, "pil"))
