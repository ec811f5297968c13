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
from models.io.published import HubRef
from tasks.artifacts.migrations.commit_keys import as_in_stored_keys
from tasks.artifacts.pinning.pretrained import JOINT_CLASSES, check_safetensors, pin_transformers
from tasks.data.dedup import fingerprints
from tasks.stages.curate.config import DEFAULT_CAPTIONER, CurateConfig
from tasks.stages.curate.results import Compute, CurationModel, Request

_VERSION = 1  # Raise it when a model would be asked differently.
_CAPTIONS_AT_ONCE = {"cpu": 8, "mps": 8, "cuda": 32}
_EMBEDDINGS_AT_ONCE = 16
_UNFINISHED_SENTENCE = re.compile(r"(?<=[.!?]) [^.!?]*$")


def fingerprinter() -> CurationModel:
    identity = digest(["fingerprints", fingerprints.VERSION])
    return CurationModel("fingerprints", identity, _load_fingerprinter, min_part_size=512)


def captioner(config: CurateConfig) -> CurationModel:
    name = str(config.captioner).removeprefix("hf:")
    if name == "default":
        name = DEFAULT_CAPTIONER
    auto = import_extra("transformers.models.auto.modeling_auto", "encoders")
    classes = dict.fromkeys(
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, "AutoModelForImageTextToText"
    )
    wanted = f"a vision-language model, such as {DEFAULT_CAPTIONER}"
    ref = as_in_stored_keys(pin_transformers(name, None, classes, wanted))
    check_safetensors(ref)
    return CurationModel(
        "captioning",
        digest(["captions", _VERSION, ref.identity, config.caption_tokens]),
        functools.partial(_Captioner, ref, config.caption_tokens),
        min_part_size=16,
        published={"name": ref.name, "revision": ref.revision},
        network_config=ref.config.get_text_config(),
    )


def embedder(config: CurateConfig) -> CurationModel:
    name = config.similarity_model.removeprefix("hf:")
    ref = as_in_stored_keys(pin_transformers(name, None, JOINT_CLASSES))
    ref.pixel_scaling()  # If that is missing, it is reported before any work.
    return CurationModel(
        "embeddings",
        digest(["embeddings", _VERSION, ref.identity]),
        functools.partial(_Embedder, ref),
        min_part_size=64,
        published={"name": ref.name, "revision": ref.revision},
        network_config=ref.config,
    )


def _open(jpeg: bytes | None) -> Image.Image:
    return Image.open(io.BytesIO(jpeg or b""))


def _load_fingerprinter() -> Compute:
    return lambda requests: [fingerprints.fingerprint(_open(jpeg)) for jpeg, _ in requests]


class _Captioner:
    """Writes a caption for each request's image, with the request's text as the prompt."""

    def __init__(self, ref: HubRef, max_tokens: int) -> None:
        from models.io.devices import choose_device  # They import torch.
        from models.layers.lowering import has_bfloat16

        self._processor = ref.load("AutoProcessor", ref.subfolder)
        if not getattr(self._processor, "chat_template", None):
            raise UserError(
                f"{ref.name} has no chat template, so it cannot be given a prompt. Name an "
                f"instruction-tuned model, such as {DEFAULT_CAPTIONER}."
            )
        in_16_bits = has_bfloat16(choose_device("auto"))
        self._model = ref.load_encoder("bfloat16" if in_16_bits else "float32")
        self._processor.tokenizer.padding_side = "left"
        self._options = {"padding": True}
        # A view has no more detail than one tile, and tiles would cost up to 17 times as much.
        if hasattr(self._processor.image_processor, "do_image_splitting"):
            self._options["do_image_splitting"] = False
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
    """Gives a unit vector in float16 for a request's image, or for its text if it has no image."""

    def __init__(self, ref: HubRef) -> None:
        from models.text.encoders import JointEncoder

        self._encoder = JointEncoder(ref)

    def __call__(self, requests: Sequence[Request]) -> list[bytes]:
        vectors: dict[int, np.ndarray] = {}  # By the number of the request.
        policy = ImagePolicy(self._encoder.image_size, fit="pad")
        images = [(number, jpeg) for number, (jpeg, _) in enumerate(requests) if jpeg]
        for start in range(0, len(images), _EMBEDDINGS_AT_ONCE):
            batch = dict(images[start : start + _EMBEDDINGS_AT_ONCE])
            found = self._encoder.embed_images(
                [load_image(each, policy) for each in batch.values()]
            )
            vectors.update(zip(batch, found, strict=True))
        if texts := {number: text for number, (jpeg, text) in enumerate(requests) if not jpeg}:
            found, _ = self._encoder.embed_texts(list(texts.values()))
            vectors.update(zip(texts, found, strict=True))
        return [vectors[number].astype("<f2").tobytes() for number in sorted(vectors)]
