"""Making the text tokenizer that a generator is trained with."""

import functools
from collections import Counter

from tokenizers import Tokenizer

from infra import storage
from infra.errors import UserError
from infra.runtime.mapping import map_once_it_pays
from infra.storage.manifest import File, Manifest, digest, stage_key, store
from infra.text import decode
from models.io.hub import find_snapshot
from models.text.tokenizer import TextTokenizer
from tasks.artifacts.keys import keyed
from tasks.artifacts.outputs import find_intact
from tasks.data.shards import read_index
from tasks.stages.train_dalle.config import TextConfig

_VERSION = 1
_FILE = "tokenizer.json"


def prepare_tokenizer(config: TextConfig, tokens: Manifest, root: str) -> Manifest:
    """Train or fetch the tokenizer, and measure how long the captions are in its tokens."""
    definition = fetch_tokenizer(config.tokenizer, root) if config.tokenizer else None
    inputs = {"captions": tokens.inputs["captions"], "definition": digest(definition)}
    # What a given tokenizer holds matters, and not where it lies.
    settings = keyed(TextConfig(None, config.vocab_size, config.max_tokens))
    key = stage_key("tokenizer", _VERSION, inputs, settings)
    uri = storage.join(root, "tokenizers", key)
    if found := find_intact(uri)[0]:
        return found
    if definition:
        tokenizer = TextTokenizer(definition, config.max_tokens)
    else:
        captions = (each for index in _indexes(tokens, "train/") for each in _captions(index))
        tokenizer = TextTokenizer.train(captions, config.vocab_size, config.max_tokens)
    make = functools.partial(_Measurer, tokenizer.definition, config.max_tokens)
    lengths, cuts = zip(*map_once_it_pays(make, _indexes(tokens)), strict=True)
    metrics: dict[str, float] = {
        "vocab_size": tokenizer.vocab_size,
        "longest_caption": min(max(lengths), config.max_tokens),
        "captions_cut": sum(cuts),
    }
    files = {_FILE: store(uri, _FILE, tokenizer.definition.encode())}
    return Manifest(uri, "tokenizer", key, inputs, settings, files, metrics).commit()


class _Measurer:
    """Gives the most tokens that a caption of an index has, and how many captions are cut."""

    def __init__(self, definition: str, max_tokens: int) -> None:
        self._tokenizer = TextTokenizer(definition, max_tokens)
        self._max_tokens = max_tokens

    def __call__(self, index: File) -> tuple[int, int]:
        counts = Counter(_captions(index))
        lengths = [len(each) for each in self._tokenizer.encode(list(counts), cut=False)]
        pairs = zip(lengths, counts.values(), strict=True)
        return max(lengths, default=0), sum(n for length, n in pairs if length > self._max_tokens)


def _indexes(tokens: Manifest, prefix: str = "") -> list[File]:
    names = sorted(n for n in tokens.files if n.startswith(prefix) and n.endswith(".parquet"))
    return [tokens.files[name] for name in names]


def _captions(index: File) -> list[str]:
    return [caption for row in read_index(index)["captions"].to_pylist() for caption in row]


def fetch_tokenizer(name: str, root: str) -> str:
    """Read the `tokenizer.json` of a file, a folder, or a model on the Hub, which is asked once."""
    kept = storage.join(root, "tokenizers", f"hub-{digest(name)}.json")
    url = storage.absolute(name) if name.endswith(".json") else storage.join(name, _FILE)
    try:
        for place in (url, kept):
            if storage.exists(place):
                definition = decode(storage.read_bytes(place), place)
                Tokenizer.from_str(definition)
                return definition
        files, _ = find_snapshot(name, None, [""], file=_FILE)
        definition = Tokenizer.from_file(str(files.find(_FILE))).to_str()
    except Exception as error:  # The library raises plain Exception, among others.
        raise UserError(
            f"Cannot load dalle.text.tokenizer={name}: {error}\nGive a {_FILE}, a folder that "
            "holds one, or the name of a Hugging Face model that has one."
        ) from error
    storage.write_bytes(kept, definition.encode())
    return definition
