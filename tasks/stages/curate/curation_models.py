"""What looks at the images: fingerprints, a captioner, and a model that embeds them with text."""

import functools
import io
import re
from collections.abc import Sequence

import numpy as np
from PIL import Image

from infra.errors import UserError, import_extra
from infra.images import ImagePolicy, load_image
from infra.storage.manifest import digest
from models.io.published import quiet, tokenize
from tasks.artifacts.pretrained import JOINT_CLASSES, Pretrained, check_safetensors, pin
from tasks.data.dedup import fingerprints
from tasks.stages.curate.config import DEFAULT_CAPTIONER, CurateConfig
from tasks.stages.curate.results import Answerer, Request, Tool

_VERSION = 1  # Raise it when a model would be asked differently.
_CAPTIONS_AT_ONCE = {"cpu": 8, "cuda": 32}
_EMBEDDINGS_AT_ONCE = 16
_UNFINISHED_SENTENCE = re.compile(r"(?<=[.!?]) [^.!?]*$")


def fingerprinter() -> Tool:
    return Tool("fingerprints", digest(["fingerprints", fingerprints.VERSION]), _fingerprinter, 512)


def captioner(config: CurateConfig) -> Tool:
    name = str(config.captioner).removeprefix("hf:")
    auto = import_extra("transformers.models.auto.modeling_auto", "encoders")
    kinds = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    wanted = f"a vision-language model, such as {DEFAULT_CAPTIONER}"
    model = pin(DEFAULT_CAPTIONER if name == "default" else name, None, kinds, wanted=wanted)
    check_safetensors(model.name, model.subfolder, "transformers", model.options)
    identity = digest(["captions", _VERSION, model.identity, config.caption_tokens])
    make = functools.partial(_Captioner, model, config.caption_tokens)
    return Tool("captioning", identity, make, 16, _named(model), model.config.get_text_config())


def embedder(config: CurateConfig) -> Tool:
    model = pin(config.similarity_model.removeprefix("hf:"), None, JOINT_CLASSES)
    model.pixel_scaling()  # It may be missing.
    identity = digest(["embeddings", _VERSION, model.identity])
    make = functools.partial(_Embedder, model)
    return Tool("embeddings", identity, make, 64, _named(model), model.config)


def _named(model: Pretrained) -> dict[str, str]:
    return {"name": model.name, "revision": model.revision}


def _open(jpeg: bytes | None) -> Image.Image:
    return Image.open(io.BytesIO(jpeg or b""))


def _fingerprinter() -> Answerer:
    return lambda requests: [fingerprints.fingerprint(_open(jpeg)) for jpeg, _ in requests]


class _Captioner:
    def __init__(self, pinned: Pretrained, max_tokens: int) -> None:
        import torch
        import transformers

        is_half = torch.cuda.is_available() and torch.cuda.is_bf16_supported()
        with quiet(transformers):
            self._processor = pinned.load_processor()
            if not getattr(self._processor, "chat_template", None):
                raise UserError(
                    f"{pinned.name} has no chat template, so it cannot be given a prompt. Name an "
                    f"instruction-tuned model, such as {DEFAULT_CAPTIONER}."
                )
            precision = "bfloat16" if is_half else "float32"
            self._model = pinned.load_model("AutoModelForImageTextToText", precision)
        self._processor.tokenizer.padding_side = "left"
        # A view has no more detail than one tile, and tiles would cost up to 17 times as much.
        splits = hasattr(self._processor.image_processor, "do_image_splitting")
        self._options = {"padding": True} | ({"do_image_splitting": False} if splits else {})
        self._max_tokens = max_tokens

    def __call__(self, requests: Sequence[Request]) -> list[bytes]:
        size = _CAPTIONS_AT_ONCE[self._model.device.type]
        batches = (requests[start : start + size] for start in range(0, len(requests), size))
        return [text.encode() for batch in batches for text in self._caption(batch)]

    def _caption(self, requests: Sequence[Request]) -> list[str]:
        contents = [
            [{"type": "image", "image": _open(jpeg)}, {"type": "text", "text": prompt}]
            for jpeg, prompt in requests
        ]
        inputs = self._processor.apply_chat_template(
            [[{"role": "user", "content": each}] for each in contents],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=dict(self._options),
        ).to(self._model.device, self._model.dtype)
        ids = self._model.generate(**inputs, max_new_tokens=self._max_tokens, do_sample=False)
        new = ids[:, inputs["input_ids"].shape[1] :]
        texts = self._processor.batch_decode(new, skip_special_tokens=True)
        return [_UNFINISHED_SENTENCE.sub("", " ".join(each.split())) for each in texts]


class _Embedder:
    """Unit vectors in float16: of a request's image if it has one, and otherwise of its text."""

    def __init__(self, pinned: Pretrained) -> None:
        import transformers

        with quiet(transformers):
            self._model = pinned.load_model(JOINT_CLASSES[pinned.config.model_type], "float32")
        self._tokenizer = pinned.load_tokenizer()
        self._scaling = pinned.pixel_scaling()

    def __call__(self, requests: Sequence[Request]) -> list[bytes]:
        import torch

        from models.text.encoders import image_embeddings, text_embeddings

        config = self._model.config
        vectors = dict[int, torch.Tensor]()
        policy = ImagePolicy(config.vision_config.image_size, fit="pad")
        images = [(n, jpeg) for n, (jpeg, _) in enumerate(requests) if jpeg]
        for start in range(0, len(images), _EMBEDDINGS_AT_ONCE):
            numbers, jpegs = zip(*images[start : start + _EMBEDDINGS_AT_ONCE], strict=True)
            pixels = torch.from_numpy(np.stack([load_image(each, policy) for each in jpegs]))
            found = image_embeddings(self._model, pixels, *self._scaling)
            vectors |= dict(zip(numbers, found, strict=True))
        if texts := {n: text for n, (jpeg, text) in enumerate(requests) if not jpeg}:
            length = config.text_config.max_position_embeddings
            ids, _ = tokenize(self._tokenizer, list(texts.values()), length)
            found = text_embeddings(self._model, ids, length, self._tokenizer.pad_token_id)
            vectors |= dict(zip(texts, found, strict=True))
        return [vectors[n].numpy().astype("<f2").tobytes() for n in range(len(requests))]
