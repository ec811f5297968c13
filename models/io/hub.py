"""The files of a published model, on the Hugging Face Hub or in a folder, and their hashes.

A file is either there or known to be absent. A request that fails raises, because a model that is
taken to lack a file would get another hash, and might be read in another way.
"""

import functools
import hashlib
import json
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import ModelError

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
_SHA256 = re.compile("[0-9a-f]{64}")


class HubError(ModelError):
    """A published model, or one of its files, cannot be had."""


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
        from huggingface_hub import hf_hub_download

        cached = self._cached(file)
        if cached is not None or self.offline:
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(self.name, file, **self.options))
        except Exception as error:  # The client, its HTTP library and the disk have their own.
            self._raise_unless_absent(file, error)
            return None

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
        """Tell whether a file can be had at once, without the client's half minute of retries."""
        if self._must_ask_about(file):
            return self._etag(file) is not None
        return self.find(file) is not None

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
            hashes |= self._weight_hashes(subfolder)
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
        from huggingface_hub import hf_hub_download

        hf_hub_download(self.name, config, revision=revision, cache_dir=self.cache_dir)
        return self

    def _weight_hashes(self, subfolder: str) -> dict[str, str | None]:
        for name in _WEIGHTS:
            file = posixpath.join(subfolder, name)
            if sha256 := self._large_file_hash(file):
                return {file: sha256}
            if index := self.read_json(f"{file}.index.json"):
                shards = {posixpath.join(subfolder, each) for each in index["weight_map"].values()}
                return {shard: self._large_file_hash(shard) for shard in shards}
        return {}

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
        try:
            return _ask_about(self.name, file, self.commit).etag
        except Exception as error:
            self._raise_unless_absent(file, error)
            return None

    def _cached(self, file: str) -> object:
        """Return a path, the cache's mark for an absent file, or None if it knows nothing."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.name, file, self.cache_dir, self.commit)

    def _raise_unless_absent(self, file: str, error: Exception) -> None:
        _raise_if_gated(self.name, error)
        if _status(error) != 404:
            raise HubError(
                f"{file} of {self.name} could not be fetched from the Hugging Face Hub "
                f"({first_line(error.__cause__ or error)}). Run the same again, or set "
                "HF_HUB_OFFLINE=1 to use only what this machine has."
            ) from error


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
                if not offline and (commit := _commit_on_the_hub(name, config, revision)):
                    return Snapshot(name, commit, cache_dir), subfolder
        except Exception as error:
            _raise_if_gated(name, error)
            failure = error
        for subfolder, config in configs.items():
            if commit := _cached_commit(name, config, revision, cache_dir):
                return Snapshot(name, commit, cache_dir, offline=True), subfolder
    if failure:
        raise HubError(
            f"{name} is neither a folder nor in this machine's cache, and the Hugging Face Hub "
            f"cannot be reached ({first_line(failure)}). Check the network, HF_ENDPOINT and "
            "HF_HUB_OFFLINE, or download the model elsewhere and name its folder."
        ) from failure
    where = f"{name} on this machine" if offline else name
    remedy = ", and run once without offline" if offline else ""
    raise NoSuchModelError(
        f"There is no model with a {configs[subfolders[0]]} at {where}. Name a folder, or a model "
        f"on the Hugging Face Hub that you can reach{remedy}."
    )


def first_line(error: BaseException) -> str:
    """Shorten a library's error, so that it can be quoted in one of ours."""
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:300]}"


def _cached_commit(name: str, file: str, revision: str | None, cache_dir: str | None) -> str | None:
    """Return the commit that a revision last meant on this machine, if the file is cached."""
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        path = try_to_load_from_cache(name, file, cache_dir, revision)
    except errors.HFValidationError:
        return None
    # The cache's layout is snapshots/COMMIT/FILE, and FILE may lie in a subfolder.
    return Path(path).parents[file.count("/")].name if isinstance(path, str) else None


def _commit_on_the_hub(name: str, file: str, revision: str | None) -> str | None:
    """Return the commit that a revision means, or None if the Hub has no such file."""
    from huggingface_hub import errors

    try:
        return _ask_about(name, file, revision).commit_hash
    except errors.HFValidationError:
        return None
    except errors.HfHubHTTPError as error:
        # The Hub answers 401 for a model that does not exist, as it does for a private one.
        if isinstance(error, errors.GatedRepoError) or _status(error) not in (401, 403, 404):
            raise
        return None


def _ask_about(name: str, file: str, revision: str | None) -> Any:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(name, file, revision=revision)
    metadata = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    if not (metadata.commit_hash and metadata.etag):  # Such as the login page of a proxy.
        raise OSError(f"The answer from {url} is not that of a Hub.")
    return metadata


def _status(error: BaseException) -> int | None:
    """Return the HTTP status behind an error, which the client may have wrapped in another."""
    response = getattr(error, "response", None)
    if response is not None:
        return int(response.status_code)
    return _status(error.__cause__) if error.__cause__ else None


def _raise_if_gated(name: str, error: Exception) -> None:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        raise HubError(f"{name} is gated. Accept its terms on the Hub, and set HF_TOKEN.") from None


def _sha256(path: Path) -> str:
    """Hash a file. Weights are large, so the result is remembered until the file changes."""
    return _remembered_sha256(path, path.stat().st_ctime_ns)


@functools.lru_cache(maxsize=256)
def _remembered_sha256(path: Path, _changed_at: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
