"""Turning text into GPT-2 ids and back, which is how DALLE-mtf's TFRecords hold captions."""

import functools
import os
from collections.abc import Sequence

from tokenizers import Tokenizer

from infra.errors import UserError

_REPOSITORY = "openai-community/gpt2"
_VARIABLE = "TESSERA_GPT2_TOKENIZER"
_END_OF_TEXT = 50256
_PADDING = 50257


def encode(text: str) -> list[int]:
    return _tokenizer(os.environ.get(_VARIABLE)).encode(text, add_special_tokens=False).ids


def decode(ids: Sequence[int]) -> str:
    """Return a caption's text, without padding. An id of another vocabulary is `OverflowError`."""
    for each in ids:
        if not 0 <= each <= _PADDING:
            raise OverflowError(f"{each} is not a GPT-2 id")
    words = [each for each in ids if each < _END_OF_TEXT]
    return _tokenizer(os.environ.get(_VARIABLE)).decode(words)


@functools.cache
def _tokenizer(path: str | None) -> Tokenizer:
    """Load the tokenizer from the user's file, or else from the Hugging Face Hub."""
    try:
        tokenizer = Tokenizer.from_file(path or _download())
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise UserError(
            f"Captions in TFRecords are GPT-2 ids, and GPT-2's tokenizer could not be loaded from "
            f"{path or _REPOSITORY} ({error}). Set {_VARIABLE} to a copy of its tokenizer.json."
        ) from error
    if tokenizer.token_to_id("<|endoftext|>") != _END_OF_TEXT:
        raise UserError(f"{path} is not GPT-2's tokenizer. Point {_VARIABLE} at that, or unset it.")
    tokenizer.encode_special_tokens = True  # "<|endoftext|>" in a caption stays text.
    return tokenizer


def _download() -> str:
    """Return the path of GPT-2's `tokenizer.json`. A cached copy costs no request."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(_REPOSITORY, "tokenizer.json", local_files_only=True)
    except FileNotFoundError:
        return hf_hub_download(_REPOSITORY, "tokenizer.json")
