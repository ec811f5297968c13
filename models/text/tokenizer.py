"""The text tokenizer: byte-level BPE trained on the captions, or a Hugging Face tokenizer."""

import json
import re
from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers, trainers
from tokenizers.models import BPE

from ..examples import NoiseKey, Text

TEMPLATE = "prompt_template"
"""What stands before and after a published generator's prompts. It is kept in the "model" of a
`tokenizer.json`, the only place where the library passes over a key that it does not know."""


class TextTokenizer:
    """Turns text into ids and back. No text, whatever it looks like, becomes a special token."""

    def __init__(self, definition: str, max_tokens: int) -> None:
        """`definition` is the content of a `tokenizer.json`."""
        self.definition = definition
        self.max_tokens = max_tokens
        self._tokenizer = Tokenizer.from_str(definition)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._template: list[str] | None = json.loads(definition)["model"].get(TEMPLATE)
        self._tokenizer.encode_special_tokens = self._template is None
        self.vocab_size: int = max(self._tokenizer.get_vocab().values()) + 1

    @classmethod
    def train(cls, captions: Iterable[str], vocab_size: int, max_tokens: int) -> "TextTokenizer":
        """Learn BPE. Case and spacing are folded, so that "A  Cat" draws what "a cat" draws."""
        tokenizer = Tokenizer(BPE())
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            min_frequency=2,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        tokenizer.train_from_iterator(map(tidy, captions), trainer)
        return cls(json.dumps(json.loads(tokenizer.to_str()), sort_keys=True), max_tokens)

    def encode(self, texts: Sequence[str], *, cut: bool = True) -> list[Text]:
        limit = self.max_tokens if cut else None
        if self._template:
            before, after = self._template
            return [Text(self._in_template(tidy(text), before, after, limit)) for text in texts]
        encode = self._tokenizer.encode
        return [Text(encode(tidy(text), add_special_tokens=False).ids[:limit]) for text in texts]

    def read(self, prompt: str) -> tuple[Sequence[int], bool]:
        """Return a prompt's ids, and whether it had to be cut."""
        (text,) = self.encode([prompt])
        (whole,) = self.encode([prompt], cut=False)
        return text.ids, len(text) < len(whole)

    def with_noise(self, text: Text, strength: float, key: NoiseKey) -> Text:
        return text

    def _in_template(self, text: str, before: str, after: str, limit: int | None) -> list[int]:
        """Tokenize a text together with its template, since tokens may span their edges."""
        tokenizer = self._tokenizer
        marks = (each for each in tokenizer.get_added_tokens_decoder().values() if each.special)
        pattern = "|".join(re.escape(each.content) for each in marks)
        text = re.sub(pattern, " ", text) if pattern else text
        ids = tokenizer.encode(before + text + after).ids
        if limit is None or len(ids) <= limit:
            return ids
        ending = tokenizer.encode(after, add_special_tokens=False).ids
        return ids[: max(1, limit - len(ending))] + ending

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids)).strip()


def tidy(text: str) -> str:
    """Collapse white space, and replace what is not valid Unicode."""
    # A lone surrogate, as from a badly encoded argument, is not text to the tokenizer.
    return " ".join(text.encode(errors="replace").decode().split())
