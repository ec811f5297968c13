"""The files of a published model, on the Hugging Face Hub or in a folder, and their hashes.

A file is either there or known to be absent. A request that fails raises, because a model that is
taken to lack a file would get another hash, and might be read in another way.
"""

import functools
import hashlib
import json
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import ModelError

CONFIG = "config.json"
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
_WEIGHTS = ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")
_SHA256 = re.compile("[0-9a-f]{64}")
_COMMIT = re.compile("[0-9a-f]{40}")


class HubError(ModelError):
    """A published model, or one of its files, cannot be had."""


class NoSuchModelError(HubError):
    """The Hub or the folder has no model under that name and revision."""


@dataclass(frozen=True)
class Snapshot:
    """One commit of a model on the Hub, or a folder as it is now."""

    name: str
    """On the Hub, or the absolute path of a folder."""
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
        if self.is_folder:
            return {}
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
        for subfolder in dict.fromkeys(subfolders):
            if any(self.find(subfolder, file) for file in files):
                return subfolder
        return None

    def read_json(self, *parts: str) -> dict[str, Any] | None:
        path = self.find(*parts)
        return None if path is None else json.loads(path.read_bytes())

    def digest(self, subfolder: str, tokenizer_subfolder: str) -> str:
        """Hash the weights, configs and vocabulary. Stage keys hold this, so it must not change."""
        if self.is_folder:
            return _folder_digest(self.name, {subfolder, tokenizer_subfolder})
        files = [posixpath.join(subfolder, name) for name in _SETTINGS]
        has_tokenizer_json = self.find(tokenizer_subfolder, "tokenizer.json")
        vocabularies = ("tokenizer.json",) if has_tokenizer_json else _OLDER_VOCABULARIES
        for name in (*_TOKENIZER_SETTINGS, *vocabularies):
            files.append(posixpath.join(tokenizer_subfolder, name))
        hashes = {file: _sha256(path) for file in files if (path := self.find(file))}
        return _digest(hashes | dict(self._weight_hashes(subfolder)))

    def has_file_now(self, file: str) -> bool:
        """Whether a file can be had at once. For one that is not worth the client's retries."""
        if self.is_folder or self.offline or self._cached(file) is not None:
            return self.find(file) is not None
        return self._etag(file) is not None

    def _weight_hashes(self, subfolder: str) -> Iterator[tuple[str, str | None]]:
        for name in _WEIGHTS:
            file = posixpath.join(subfolder, name)
            if sha256 := self._large_file_hash(file):
                yield file, sha256
                return
            if index := self.read_json(f"{file}.index.json"):
                for shard in sorted(set(index["weight_map"].values())):
                    file = posixpath.join(subfolder, shard)
                    yield file, self._large_file_hash(file)
                return

    def _large_file_hash(self, file: str) -> str | None:
        """The Hub tags a large file with its SHA-256, and the cache names its copy after that."""
        if self._cached(file) is None and not self.offline:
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
        """A path, None if the cache knows nothing, or the cache's mark for an absent file."""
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
) -> tuple[Snapshot, str]:
    """Find the commit that a revision means now, and the first subfolder with a `config.json`.

    If the Hub does not answer, the revision means what it last meant on this machine.
    """
    failure = None
    if Path(name).is_absolute():
        folder = Snapshot(name)
        if (subfolder := folder.find_first(subfolders, [CONFIG])) is not None:
            return folder, subfolder
        raise NoSuchModelError(_no_model(name, subfolders[0], offline=False))
    if not offline:
        try:
            if found := _on_the_hub(name, revision, subfolders, cache_dir):
                return found
        except Exception as error:
            _raise_if_gated(name, error)
            failure = error
    for subfolder in subfolders:
        if commit := cached_commit(name, revision, subfolder, cache_dir):
            return Snapshot(name, commit, cache_dir, offline=True), subfolder
    if failure is None:
        raise NoSuchModelError(_no_model(name, subfolders[0], offline))
    raise HubError(
        f"{name} is neither a folder nor in this machine's cache, and the Hugging Face Hub cannot "
        f"be reached ({first_line(failure)}). Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, "
        "or download the model elsewhere and name its folder."
    ) from failure


def settle_commit(
    latest: Snapshot, revision: str | None, subfolder: str, tokenizer_subfolder: str
) -> Snapshot:
    """Stay at the commit that this machine has cached, if `latest` has the same model in it.

    The cache then keeps a whole copy of what the revision means, for when the Hub is down.
    """
    if latest.is_folder or latest.offline:
        return latest
    commit = cached_commit(latest.name, revision, subfolder, latest.cache_dir)
    if commit == latest.commit:
        return latest
    # This comes first, so that the cache moves on only once every small file has arrived.
    digest = latest.digest(subfolder, tokenizer_subfolder)
    cached = replace(latest, commit=commit)
    if commit and cached.digest(subfolder, tokenizer_subfolder) == digest:
        return cached
    from huggingface_hub import hf_hub_download

    file = posixpath.join(subfolder, CONFIG)
    hf_hub_download(latest.name, file, revision=revision, cache_dir=latest.cache_dir)
    return latest


def cached_commit(
    name: str, revision: str | None, subfolder: str, cache_dir: str | None
) -> str | None:
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        path = try_to_load_from_cache(name, posixpath.join(subfolder, CONFIG), cache_dir, revision)
    except errors.HFValidationError:
        return None
    # The cache's layout is snapshots/COMMIT/SUBFOLDER/FILE.
    return Path(path).parents[len(Path(subfolder).parts)].name if isinstance(path, str) else None


def is_commit(revision: str) -> bool:
    return bool(_COMMIT.fullmatch(revision))


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:300]}"


def _on_the_hub(
    name: str, revision: str | None, subfolders: Sequence[str], cache_dir: str | None
) -> tuple[Snapshot, str] | None:
    from huggingface_hub import errors

    for subfolder in subfolders:
        try:
            commit = _ask_about(name, posixpath.join(subfolder, CONFIG), revision).commit_hash
        except errors.HFValidationError:
            return None
        except errors.HfHubHTTPError as error:
            # The Hub answers 401 for a model that does not exist, as it does for a private one.
            if isinstance(error, errors.GatedRepoError) or _status(error) not in (401, 403, 404):
                raise
        else:
            return Snapshot(name, commit, cache_dir), subfolder
    return None


def _ask_about(name: str, file: str, revision: str | None) -> Any:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(name, file, revision=revision)
    metadata = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    if not (metadata.commit_hash and metadata.etag):  # Such as the login page of a proxy.
        raise OSError(f"The answer from {url} is not that of a Hub.")
    return metadata


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error, which the client may have wrapped in another."""
    response = getattr(error, "response", None)
    if response is not None:
        return int(response.status_code)
    return _status(error.__cause__) if error.__cause__ else None


def _raise_if_gated(name: str, error: Exception) -> None:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        raise HubError(f"{name} is gated. Accept its terms on the Hub, and set HF_TOKEN.") from None


def _no_model(name: str, subfolder: str, offline: bool) -> str:
    return (
        f"There is no model with a {posixpath.join(subfolder, CONFIG)} at {name}"
        f"{' on this machine' * offline}. Name a folder, or a model on the Hugging Face "
        f"Hub that you can reach{', and run once without offline' * offline}."
    )


def _folder_digest(folder: str, subfolders: Collection[str]) -> str:
    files = (path for subfolder in subfolders for path in Path(folder, subfolder).iterdir())
    hashes = {
        path.relative_to(folder).as_posix(): _sha256(path)
        for path in files
        if path.suffix in _FOLDER_SUFFIXES and path.is_file()
    }
    return _digest(hashes)


def _digest(hashes: dict[str, Any]) -> str:
    text = json.dumps(hashes, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _sha256(path: Path) -> str:
    return _remembered_sha256(path, path.stat().st_ctime_ns)


@functools.lru_cache(maxsize=256)
def _remembered_sha256(path: Path, _changed_at: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
