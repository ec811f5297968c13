"""What a model's training captions were like: their words, and a few of them as examples."""

import dataclasses
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from infra import storage
from infra.errors import UserError
from infra.storage.manifest import File, Manifest
from tasks.artifacts.bundles import content_digest
from tasks.artifacts.lineage import ancestry
from tasks.artifacts.stored_models import StoredModel
from tasks.data.shards import read_index

MAX_IMAGES = 250_000
"""With more than this, the captions take too long to read, and few words are missing from them."""
_NUM_EXAMPLES = 6
_NUM_CANDIDATES = 200
_NUM_SAMPLED_SHARDS = 8
_SHORT_SENTENCE = 30  # Characters.
# Thai, Japanese and Chinese have no spaces, so there each character counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


@dataclass(frozen=True)
class TrainingCaptions:
    num_images: int | None = None
    examples: list[str] = dataclasses.field(default_factory=list)
    words: list[str] | None = None
    """Every word that the model or an ancestor was trained on. None if that is not known."""


def words_of(text: str) -> list[str]:
    """Split a text into words, whose case and form are folded as a trained tokenizer does it."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).lower())


def training_captions(model: StoredModel) -> TrainingCaptions:
    """Read a model's captions once, and cache the result. It is empty without the data."""
    cached = str(storage.home() / "cache" / "captions" / f"{content_digest(model.files)}.json")
    try:
        if storage.exists(cached):
            return TrainingCaptions(**storage.read_json(cached))
        found = _read([each.tokens for each in ancestry(model.uri)])
        if found.num_images:
            storage.write_json(cached, dataclasses.asdict(found))
    except (OSError, UserError):  # A model is of use without its data.
        return TrainingCaptions()
    return found


def _read(generations: list[Manifest | None]) -> TrainingCaptions:
    """Summarise the encoded datasets of a model and its ancestors. A lost dataset is None."""
    own = generations[0]
    if own is None:
        return TrainingCaptions()
    indexes = _indexes(own)
    # The examples come from shards all over the dataset, since a source may be sorted by class.
    sampled = list(indexes)[:: math.ceil(len(indexes) / _NUM_SAMPLED_SHARDS)]
    counts = Counter(text for index in sampled for text in _captions(index) if text.strip())
    # The commonest come first, and among those the nearest in length to a short sentence.
    ranked = sorted(
        counts, key=lambda text: (-counts[text], abs(len(text) - _SHORT_SENTENCE), text)
    )
    found = TrainingCaptions(sum(indexes.values()), _varied(ranked[:_NUM_CANDIDATES]))

    # Retraining keeps most shards, so each is read once for all the generations that share it.
    distinct = {
        index.sha256: (index, size)
        for tokens in filter(None, generations)
        for index, size in _indexes(tokens).items()
    }
    if None in generations or sum(size for _, size in distinct.values()) > MAX_IMAGES:
        return found
    words: set[str] = set()
    for index, _ in distinct.values():
        words.update(words_of("\n".join(set(_captions(index)))))
    return dataclasses.replace(found, words=sorted(words))


def _indexes(tokens: Manifest) -> dict[File, int]:
    """Return the index file of each training shard, with the number of its images."""
    sizes = enumerate(tokens.details["shard_sizes"]["train"])
    return {tokens.files[f"train/{shard:05}.parquet"]: size for shard, size in sizes}


def _captions(index: File) -> Iterator[str]:
    return (caption for row in read_index(index)["captions"].to_pylist() for caption in row)


def _varied(captions: list[str]) -> list[str]:
    """Choose a few captions, each with the largest share of words that those before it lack."""
    words = {each: set(words_of(each)) for each in captions}
    chosen: list[str] = []
    seen: set[str] = set()
    while words and len(chosen) < _NUM_EXAMPLES:
        best = max(words, key=lambda each: len(words[each] - seen) / max(1, len(words[each])))
        chosen.append(best)
        seen |= words.pop(best)
    return chosen
