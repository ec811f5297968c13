"""Reading prompts with a pipeline's own text encoders, which are loaded only once one is needed."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

from ...errors import ModelError
from ...examples import STATES, NoiseKey, Text
from ...io.devices import free_bytes
from ...io.loading import create_autoencoder
from ...io.published import HubRef, import_library, quiet
from ...io.quantizing import room_to_draw
from ...spec import ModelSpec, Reference
from ...text.frozen import Lookup
from .model import library_class
from .traits import PipelineTraits

_TEXTS_REMEMBERED = 16  # One may have 16 MB of states.
_MAX_CHARACTERS = 100_000  # Far more than fit, but a tokenizer would read them all.
_ROOM_ON_A_GPU = 1.25  # Times the weights.


def text_encoders(description: Reference) -> list[HubRef]:
    """List the encoders. On the Hub they share one commit, which only the first of them states."""
    first = HubRef.of(description)
    refs = [first]
    for other in description["others"]:
        revision = other["digest"] if first.is_folder else first.revision
        refs.append(HubRef.of(other | {"name": first.name, "revision": revision}))
    return refs


def partial_pipeline(family: PipelineTraits, **components: Any) -> Any:
    """Make the library's pipeline from some of its components, with None for the others."""
    kind = library_class(family.model_type)
    parameters = inspect.signature(kind).parameters.values()
    absent = {each.name: None for each in parameters if each.default is each.empty}
    with quiet(import_library("diffusers")):
        return kind(**absent | components)


class PromptEncoder:
    """Computes states. As they are stored they are bfloat16, which NumPy holds as int16.

    Float16 would not do, since a language model has a few values that may lie beyond its range.
    """

    def __init__(
        self,
        family: PipelineTraits,
        description: Reference,
        device: torch.device | str,
        spare_bytes: int = 0,
    ) -> None:
        """It leaves `spare_bytes` of a GPU free, or else stays on the host."""
        self._spare_bytes = spare_bytes
        self._family = family
        self._refs = text_encoders(description)
        self._device = torch.device(device)
        self._max_tokens = description["max_tokens"]

    def __call__(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self.states(text).bfloat16().view(torch.int16).numpy() for text in texts]

    @torch.no_grad()
    def states(self, text: str) -> torch.Tensor:
        """Encode one text alone, so that its states depend on no other, even by rounding."""
        pipeline = self._pipeline
        with (
            torch.autocast(pipeline.device.type, enabled=False),
            quiet(import_library("diffusers")),
        ):
            states = self._family.encode_prompt(pipeline, _valid(text), self._max_tokens)
        if not states.isfinite().all():
            raise ModelError(f"The text encoder of {self._refs[0].name} gives no finite output.")
        return states.float().cpu().contiguous()

    def tokenize(self, texts: Sequence[str]) -> tuple[list[list[int]], int]:
        """Return the ids that are read of each text, and how many texts were too long."""
        room = self._max_tokens - self._family.template_tokens
        tokenizer = self._tokenizers[0]
        ids = tokenizer(list(map(_valid, texts)), add_special_tokens=False, verbose=False).input_ids
        return [each[:room] for each in ids], sum(len(each) > room for each in ids)

    @functools.cached_property
    def _tokenizers(self) -> list[Any]:
        return [ref.load_tokenizer() for ref in self._refs]

    @functools.cached_property
    def _pipeline(self) -> Any:
        """Load the encoders, onto the GPU if that has room for them beside what it holds."""
        models = [ref.load_model(dtype="auto") for ref in self._refs]
        if (free := free_bytes(self._device)) is not None:
            num_bytes = 2 * sum(each.numel() for model in models for each in model.parameters())
            if max(_ROOM_ON_A_GPU * num_bytes, num_bytes + self._spare_bytes) < free:
                # Cast first, as the GPU may have no room for them in float32.
                models = [_parameters_in_16_bits(model).to(self._device) for model in models]
        components: dict[str, Any] = {}
        for ref, model, tokenizer in zip(self._refs, models, self._tokenizers, strict=True):
            components |= {ref.subfolder: model, ref.tokenizer_subfolder: tokenizer}
        return partial_pipeline(self._family, **components)


class PromptReader:
    """A `TextEncoder` that takes states from those that were stored, or else computes them."""

    vocab_size = 0

    def __init__(
        self,
        family: PipelineTraits,
        spec: ModelSpec,
        device: torch.device | str,
        lookup: Lookup | None,
    ) -> None:
        description = cast(Reference, spec.text_encoder)
        self.max_tokens = description["max_tokens"]
        self._family = family
        self._base = cast(Reference, spec.base)
        spared = room_to_draw(create_autoencoder(spec.autoencoder))
        self._encoder = PromptEncoder(family, description, device, spared)
        self._lookup = lookup
        self._states = functools.lru_cache(_TEXTS_REMEMBERED)(self._find_states)

    def encode(self, texts: Sequence[str]) -> list[Text]:
        """The denoiser reads no ids, so those of a text here only count its states."""
        found = map(self._states, texts)
        return [Text(range(len(each)), {STATES: each}, self._blank) for each in found]

    def decode(self, ids: Sequence[int]) -> str:
        raise ModelError("This model writes no captions.")

    def read(self, prompt: str) -> tuple[list[int], bool]:
        (ids,), num_cut = self._encoder.tokenize([prompt])
        return ids, num_cut > 0

    def with_noise(self, text: Text, strength: float, key: NoiseKey) -> Text:
        return text

    @functools.cached_property
    def _blank(self) -> Text:
        states = self._family.blank_states(self._states(self._family.blank_prompt), self._base)
        return Text((), {STATES: states})

    def _find_states(self, text: str) -> np.ndarray:
        """Stored states stay in their mapped file until a batch is made, since they are large."""
        stored = self._lookup(text) if self._lookup else None
        return self._encoder.states(text).numpy() if stored is None else stored


def _parameters_in_16_bits(model: Any) -> Any:
    """Cast a model's weights, and leave its tables of positions in float32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def _valid(text: str) -> str:
    """Replace what is not valid Unicode. Spacing stays as it is, as in the library."""
    return text[:_MAX_CHARACTERS].encode(errors="replace").decode()
