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
_MAX_QUOTED = 60  # Characters.


class PromptNotes:
    """Writes the notes on prompts for one model."""

    def __init__(self, model: StoredModel, bundle: "Bundle") -> None:
        self._model = model
        self._bundle = bundle

    def __call__(self, prompt: str, draws: bool = True) -> list[str]:
        """Return a sentence for each way in which the model does not read a prompt as it is.

        `draws` is False for a text that is only scored, which no text encoder reads.
        """
        notes = []
        if draws and (reading := self._bundle.reading(prompt)):
            notes.append(_reading_in_words(reading))
        words = dict.fromkeys(words_of(prompt))
        if unseen := [word for word in words if self._known and word not in self._known]:
            notes.append(f"The model never saw {self._list_words(unseen)} in training.")
        if lost := self._bundle.overflow(prompt):
            notes.append(f"The prompt is too long for the model, which ignores {quoted(lost)}.")
        return notes

    @functools.cached_property
    def _known(self) -> frozenset[str]:
        """Every word that the model was trained on, or none if that cannot be told."""
        spec = self._model.spec
        if spec.base or spec.text_encoder:  # It knows words that its captions lack.
            return frozenset()
        return frozenset(training_captions(self._model).words or ())

    @functools.cached_property
    def _known_by_initial(self) -> dict[str, list[str]]:
        groups = itertools.groupby(sorted(self._known), lambda word: word[0])
        return {initial: list(words) for initial, words in groups}

    def _list_words(self, words: list[str]) -> str:
        """Name the first few words, as in `"a", "b" or 3 more`."""
        names = [quoted(word) + self._spelling_hint(word) for word in words[:_MAX_WORDS_NAMED]]
        if num_others := len(words) - len(names):
            names.append(f"{num_others} more")
        *first, last = names
        return f"{', '.join(first)} or {last}" if first else last

    def _spelling_hint(self, word: str) -> str:
        if len(word) <= 3:  # Any short word is close to some other.
            return ""
        candidates = self._known_by_initial.get(word[0], [])  # Few slips are in the first letter.
        matches = difflib.get_close_matches(word, candidates, n=1, cutoff=0.8)
        return f' (it knows "{matches[0]}")' if matches else ""


def _reading_in_words(reading: dict[str, str | None]) -> str:
    ((name, caption),) = reading.items()
    if name == "drawn_caption":
        read_as = quoted(caption) if caption else "the nearest of them"
    else:
        read_as = f"a blend of them, nearest to {quoted(caption)}" if caption else "a blend of them"
    return f"The model knows only a few captions, and reads this prompt as {read_as}."


def quoted(text: str) -> str:
    """Put a text in quotation marks, on one line, and cut it if it is long."""
    text = " ".join(text.split())
    return f'"{text[:_MAX_QUOTED]}…"' if len(text) > _MAX_QUOTED else f'"{text}"'
