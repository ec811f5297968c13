"""The files of a published model, on the Hugging Face Hub or in a folder, and their hashes.

A file is either there or known to be absent. A request that fails raises, because a model that is
taken to lack a file would get another hash, and might be read in another way.
"""

import functools
import hashlib
import itertools
import json
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .hub_client import HubError, HubUnavailableError, ask_about, download, first_line

CONFIG = "config.json"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
# These lists decide stage keys. A name that is added to one makes users train again.
_FOLDER_SUFFIXES = (".json", ".safetensors", ".bin", ".model", ".txt")
_SETTINGS = (
    CONFIG,
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "1_Pooling/config.json",
)
_TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
_OLDER_VOCABULARIES = (
    "spiece.model",
    "sentencepiece.bpe.model",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
# In the order in which the libraries look for them.
_WEIGHTS = ("model.safetensors", DIFFUSERS_WEIGHTS, "pytorch_model.bin")
_VARIANTS = ("bf16", "fp16")
"""Copies of the weights in another precision, which are read only if there is no plain one."""
_SHA256 = re.compile("[0-9a-f]{64}")


class NoSuchModelError(HubError):
    """The Hub or the folder has no model under that name and revision."""


@dataclass(frozen=True)
class Snapshot:
    """One commit of a model on the Hub, or a folder as it is now."""

    name: str
    """Its name on the Hub, or the absolute path of a folder."""
    commit: str | None = None
    cache_dir: str | None = None
    offline: bool = False
    """Whether the files in this machine's cache are taken to be all that there are."""

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def options(self) -> dict[str, Any]:
        """The arguments with which `from_pretrained` and `hf_hub_download` read these files."""
        return {
            "revision": self.commit,
            "cache_dir": self.cache_dir,
            "local_files_only": self.offline,
        }

    def find(self, *parts: str) -> Path | None:
        """Download a file if need be and return its path, or None if the model lacks it."""
        file = posixpath.join(*parts)
        if self.is_folder:
            path = Path(self.name, file)
            return path if path.is_file() else None
        cached = self._cached(file)
        if cached is not None or self.offline:
            return Path(cached) if isinstance(cached, str) else None
        return download(self.name, file, self.commit, self.cache_dir)

    def find_first(self, subfolders: Sequence[str], files: Sequence[str]) -> str | None:
        """Return the first of the subfolders that has any of the files."""
        for subfolder in subfolders:
            if any(self.find(subfolder, file) for file in files):
                return subfolder
        return None

    def read_json(self, *parts: str) -> dict[str, Any] | None:
        path = self.find(*parts)
        return None if path is None else json.loads(path.read_bytes())

    def has_file_now(self, file: str) -> bool:
        """Tell whether a file can be had at once, without downloading it or trying again."""
        if self._must_ask_about(file):
            return self._etag(file) is not None
        return self.find(file) is not None

    def variant(self, subfolder: str) -> str | None:
        """Return "fp16" or "bf16" if it has its weights only under such a name."""
        return self._weights(subfolder)[0]

    def has_weights(self, subfolder: str) -> bool:
        _, hashes = self._weights(subfolder)
        return bool(hashes) and all(hashes.values())

    def digest(self, subfolder: str, tokenizer_subfolder: str) -> str:
        """Hash the weights, configs and vocabulary. Stage keys hold this, so it must not change."""
        hashes: dict[str, str | None] = {}
        if self.is_folder:
            for each in {subfolder, tokenizer_subfolder}:
                for path in Path(self.name, each).iterdir():
                    if path.suffix in _FOLDER_SUFFIXES and path.is_file():
                        hashes[path.relative_to(self.name).as_posix()] = _sha256(path)
        else:
            has_tokenizer_json = self.find(tokenizer_subfolder, "tokenizer.json")
            vocabularies = ("tokenizer.json",) if has_tokenizer_json else _OLDER_VOCABULARIES
            files = [posixpath.join(subfolder, name) for name in _SETTINGS]
            for name in (*_TOKENIZER_SETTINGS, *vocabularies):
                files.append(posixpath.join(tokenizer_subfolder, name))
            hashes = {file: _sha256(found) for file in files if (found := self.find(file))}
            hashes |= self._weights(subfolder)[1]
        text = json.dumps(hashes, sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(text.encode()).hexdigest()[:24]

    def settled(self, revision: str | None, *subfolders: str) -> "Snapshot":
        """Stay at the commit that this machine has cached, if this later one has the same model.

        The cache then keeps a whole copy of what `revision` means, for when the Hub is down.
        `subfolders` are those of the model and of its tokenizer.
        """
        if self.is_folder or self.offline:
            return self
        config = posixpath.join(subfolders[0], CONFIG)
        cached = replace(self, commit=_cached_commit(self.name, config, revision, self.cache_dir))
        if cached == self:
            return self
        # This comes first, so that the cache moves on only once every small file has arrived.
        digest = self.digest(*subfolders)
        if cached.commit and cached.digest(*subfolders) == digest:
            return cached
        download(self.name, config, revision, self.cache_dir)
        return self

    def _weights(self, subfolder: str) -> tuple[str | None, dict[str, str | None]]:
        """Return the variant of the weights that are to be read, and each of their files' hash."""
        for variant, name in itertools.product((None, *_VARIANTS), _WEIGHTS):
            whole, index = (posixpath.join(subfolder, each) for each in weight_names(name, variant))
            if sha256 := self._large_file_hash(whole):
                return variant, {whole: sha256}
            if path := self.find(index):
                shards = {posixpath.join(subfolder, each) for each in weight_map(path).values()}
                return variant, {shard: self._large_file_hash(shard) for shard in shards}
        return None, {}

    def _must_ask_about(self, file: str) -> bool:
        return not (self.is_folder or self.offline) and self._cached(file) is None

    def _large_file_hash(self, file: str) -> str | None:
        """The Hub tags a large file with its SHA-256, and the cache names its copy after that."""
        if self._must_ask_about(file):
            etag = self._etag(file)
            if etag is None or _SHA256.fullmatch(etag):
                return etag
        path = self.find(file)
        if path is None:
            return None
        blob = path.readlink().name if path.is_symlink() else ""
        return blob if _SHA256.fullmatch(blob) else _sha256(path)

    def _etag(self, file: str) -> str | None:
        metadata = ask_about(self.name, file, self.commit)
        return metadata and metadata.etag

    def _cached(self, file: str) -> object:
        """Return a path, the cache's mark for an absent file, or None if it knows nothing."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.name, file, self.cache_dir, self.commit)


def weight_names(name: str, variant: str | None) -> tuple[str, str]:
    """Name the file that has all the weights, and the index that takes its place beside shards."""
    if variant is None:
        return name, f"{name}.index.json"
    stem, _, suffix = name.rpartition(".")
    return f"{stem}.{variant}.{suffix}", f"{name}.index.{variant}.json"


def weight_map(index: Path) -> dict[str, str]:
    """Read from an index which shard holds each tensor."""
    try:
        return dict(json.loads(index.read_bytes())["weight_map"])
    except (ValueError, LookupError, TypeError) as error:
        raise HubError(f"{index} cannot be read ({first_line(error)}). Restore it.") from None


def find_snapshot(
    name: str,
    revision: str | None,
    subfolders: Sequence[str],
    cache_dir: str | None = None,
    offline: bool = False,
    file: str = CONFIG,
) -> tuple[Snapshot, str]:
    """Find the commit that a revision means now, and the first subfolder that has the `file`.

    If the Hub does not answer, the revision means what it last meant on this machine.
    """
    configs = {subfolder: posixpath.join(subfolder, file) for subfolder in subfolders}
    failure = None
    if Path(name).is_absolute():
        offline = False  # No download could help.
        if (found := Snapshot(name).find_first(subfolders, [file])) is not None:
            return Snapshot(name), found
    else:
        try:
            for subfolder, config in configs.items():
                if not offline and (metadata := ask_about(name, config, revision)):
                    return Snapshot(name, metadata.commit_hash, cache_dir), subfolder
        except HubUnavailableError as error:
            failure = error
        for subfolder, config in configs.items():
            if commit := _cached_commit(name, config, revision, cache_dir):
                return Snapshot(name, commit, cache_dir, offline=True), subfolder
    name += f"@{revision}" if revision else ""
    if failure:
        message = f"{name} is neither a folder nor in this machine's cache. {failure}"
        raise HubError(message) from failure
    where = f"{name} on this machine" if offline else name
    remedy = ", and run once without offline" if offline else ". A private one needs HF_TOKEN"
    raise NoSuchModelError(
        f"There is no model with a {configs[subfolders[0]]} at {where}. Name a folder, or a model "
        f"on the Hugging Face Hub that you can reach{remedy}."
    )


def _cached_commit(name: str, file: str, revision: str | None, cache_dir: str | None) -> str | None:
    """Return the commit that a revision last meant on this machine, if the file is cached."""
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        path = try_to_load_from_cache(name, file, cache_dir, revision)
    except errors.HFValidationError:
        return None
    # The cache's layout is snapshots/COMMIT/FILE, and FILE may lie in a subfolder.
    return Path(path).parents[file.count("/")].name if isinstance(path, str) else None


def _sha256(path: Path) -> str:
    """Hash a file. Weights are large, so the result is remembered until the file changes."""
    return _remembered_sha256(path, path.stat().st_ctime_ns)


@functools.lru_cache(maxsize=256)
def _remembered_sha256(path: Path, _changed_at: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
