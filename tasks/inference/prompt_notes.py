"""What a user should know of a prompt: what is drawn for it, its new words and where it is cut."""

import difflib
import functools
import itertools
from typing import TYPE_CHECKING

from tasks.artifacts.captions import training_captions, words_of
from tasks.artifacts.stored_models import StoredModel

if TYPE_CHECKING:
    from models.bundle import Bundle

_MAX_WORDS_NAMED = 5
_MAX_QUOTED = 60


class PromptNotes:
    def __init__(self, model: StoredModel, bundle: "Bundle") -> None:
        self._model = model
        self._bundle = bundle

    def __call__(self, prompt: str, draws: bool = True) -> list[str]:
        """Sentences, or none if the model reads the whole prompt as it is and knows its words.

        Unless the model `draws` for the prompt, it does not read it through its text encoder.
        """
        notes = []
        if draws and (reading := self._bundle.reading(prompt)):
            notes.append(_in_words(reading))
        words = words_of(prompt)
        if words and self._known and (new := [w for w in words if w not in self._known]):
            notes.append(f"The model never saw {self._naming(new)} in training.")
        if lost := self._bundle.overflow(prompt):
            notes.append(f"The prompt is too long for the model, which ignores {quoted(lost)}.")
        return notes

    @functools.cached_property
    def _known(self) -> frozenset[str]:
        if self._model.spec.base or self._model.spec.text_encoder:
            return frozenset()  # It knows words that its captions lack.
        return frozenset(training_captions(self._model).words or ())

    @functools.cached_property
    def _by_initial(self) -> dict[str, list[str]]:
        groups = itertools.groupby(sorted(self._known), lambda word: word[0])
        return {initial: list(words) for initial, words in groups}

    def _naming(self, words: list[str]) -> str:
        words = list(dict.fromkeys(words))
        names = [quoted(word) + self._hint(word) for word in words[:_MAX_WORDS_NAMED]]
        if others := len(words) - len(names):
            names.append(f"{others} more")
        return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))

    def _hint(self, word: str) -> str:
        """Any short word is close to some other, and few slips are in the first letter."""
        known = self._by_initial.get(word[0], []) if len(word) > 3 else []
        return "".join(f' (it knows "{n}")' for n in difflib.get_close_matches(word, known, 1, 0.8))


def _in_words(reading: dict[str, str | None]) -> str:
    ((name, caption),) = reading.items()
    if name == "drawn_caption":
        nearest = quoted(caption) if caption else "the nearest of them"
        return f"The model knows only a few captions, and reads this prompt as {nearest}."
    nearest = f", nearest to {quoted(caption)}" if caption else ""
    return (
        f"The model knows only a few captions, and reads this prompt as a blend of them{nearest}."
    )


def quoted(text: str) -> str:
    """On one line, and cut if it is long."""
    text = " ".join(text.split())
    return f'"{text[:_MAX_QUOTED]}{"…" * (len(text) > _MAX_QUOTED)}"'
