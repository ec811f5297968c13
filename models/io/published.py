"""A published model, which a bundle names and pins instead of holding a copy of it.

Its weights are read by its own library, with no remote code. `tasks.artifacts.pinning` makes a
reference from a name that a user gave.
"""

import contextlib
import functools
import importlib
import os
import posixpath
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from ..errors import ModelError
from . import remote_code
from .hub import (
    CONFIG,
    DIFFUSERS_WEIGHTS,
    NoSuchModelError,
    Snapshot,
    find_snapshot,
    weight_map,
    weight_names,
)
from .hub_client import HubError, HubUnavailableError, ask_about, first_line

Result = TypeVar("Result")

_STORED_FIELDS = (
    "name",
    "revision",
    "library",
    "architecture",
    "subfolder",
    "tokenizer_subfolder",
    "digest",
    "variant",
)
_MAX_CHARACTERS = 100_000  # Far more than fit, but a tokenizer would read them all.


@dataclass(frozen=True)
class HubRef:
    """A pinned model. `revision` says where its files are, and `digest` what they hold."""

    name: str
    """Its name on the Hugging Face Hub, or the absolute path of a folder."""
    revision: str
    """A commit on the Hub, or a hash of the folder's files."""
    library: str
    architecture: str
    """The name of its class in that library."""
    subfolder: str = ""
    tokenizer_subfolder: str = ""
    digest: str | None = None
    """A hash of its weights and configs. A model that was keyed by its revision has none."""
    snapshot: Snapshot | None = field(default=None, compare=False)
    """Where its files were found, if this run pinned it. They then need no second check."""
    variant: str | None = None
    """The precision in the names of its weights, as in `model.fp16.safetensors`."""

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "HubRef":
        """Read the "base" or the "text_encoder" of a description."""
        return cls(**{name: stored[name] for name in _STORED_FIELDS if name in stored})

    def as_json(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in _STORED_FIELDS}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def identity(self) -> dict[str, str]:
        """What decides its results, for a key. A folder's path is no part of that."""
        return {"revision": self.digest or self.revision, "subfolder": self.subfolder}

    @property
    def weight_names(self) -> tuple[str, str]:
        """The name of its weights' file, and that of their index if they are in shards."""
        name = DIFFUSERS_WEIGHTS if self.library == "diffusers" else "model.safetensors"
        return weight_names(name, self.variant)

    def keyed_by(self, revision: str) -> "HubRef":
        """Return a reference whose `identity` holds this revision in place of the digest."""
        return replace(self, revision=revision, digest=None)

    def content(self) -> str:
        """Return its digest. If none was recorded, the files of its revision are hashed."""
        if self.digest or self.is_folder:
            return self.digest or self.revision
        snapshot, _ = find_snapshot(self.name, self.revision, [self.subfolder])
        return snapshot.digest(self.subfolder, self.tokenizer_subfolder)

    def is_same_model(self, other: "HubRef") -> bool:
        """Tell whether the two have the same name and the same weights and configs."""
        if replace(other, revision=self.revision, digest=self.digest) != self:
            return False
        if other.revision == self.revision:
            return True
        try:
            return other.content() == self.content()
        except NoSuchModelError:  # The commit has been deleted.
            return False

    @functools.cached_property
    def config(self) -> Any:
        """The config object of a model of `transformers`."""
        return self.load("AutoConfig", self.subfolder)

    def read_json(self, name: str) -> dict[str, Any]:
        """Read a file that lies beside its weights. One that it lacks counts as empty."""
        return self._using(lambda files: files.read_json(self.subfolder, name)) or {}

    def pixel_scaling(self) -> tuple[list[float], list[float]]:
        """Return the mean and the deviation by which it normalises each channel of an image."""
        scaling = self.read_json("preprocessor_config.json")
        if not scaling:
            scaling = self.read_json("processor_config.json").get("image_processor", {})
        if "image_mean" not in scaling or "image_std" not in scaling:
            raise ModelError(
                f"{self.name} does not say how to scale pixels. Save its image processor in the "
                "same folder as the model."
            )
        return scaling["image_mean"], scaling["image_std"]

    def load_tokenizer(self) -> Any:
        tokenizer = self.load("AutoTokenizer", self.tokenizer_subfolder)
        if tokenizer.pad_token_id is None:
            raise ModelError(f"The tokenizer of {self.name} has no padding token. Give it one.")
        return tokenizer

    def load_model(self, use_safetensors: bool | None = True, **options: Any) -> Any:
        """Load it on the CPU, and check that it is whole."""
        options |= {"use_safetensors": use_safetensors, "output_loading_info": True}
        options |= {"variant": self.variant} if self.variant else {}

        def load(files: Snapshot) -> Any:
            self._download_weights(files)
            return self._from_pretrained(self.architecture, self.subfolder, files, **options)

        model, loading = self._using(load)
        # The library would leave them random. A sentence encoder never uses its pooler.
        if missing := sorted(k for k in loading["missing_keys"] if not k.startswith("pooler.")):
            raise ModelError(
                f"{self.name} has no weights for {missing[0]} and {len(missing) - 1} more parts "
                f"of a {self.architecture}. Name a complete model."
            )
        return model.eval()

    def load_encoder(self, precision: str = "float32") -> Any:
        """Load a model that no bundle builds on, on the GPU if there is one.

        Its weights may be in torch's own format too, since T5 v1.1 is published in no other.
        """
        import torch

        from .devices import choose_device

        model = self.load_model(use_safetensors=None, dtype=getattr(torch, precision))
        return model.to(choose_device("auto"))

    def load(self, class_name: str, subfolder: str) -> Any:
        """Call `from_pretrained` of one of the library's classes, at the pinned revision."""
        return self._using(functools.partial(self._from_pretrained, class_name, subfolder))

    def files(self) -> Snapshot:
        """Return its files, or raise if it is a folder that has gone or changed."""
        if self.snapshot:
            return self.snapshot
        if not self.is_folder:
            return Snapshot(self.name, self.revision)
        subfolders = (self.subfolder, self.tokenizer_subfolder)
        if not all(Path(self.name, each).is_dir() for each in subfolders):
            raise ModelError(
                f"This model builds on the one in {self.name}, which is not on this machine. Copy "
                "it there, or put a link there to where it is now."
            )
        folder = Snapshot(self.name)
        if folder.digest(*subfolders) != self.revision:
            raise ModelError(
                f"The files in {self.name} have changed since a model was built on them, so it "
                "would draw nonsense. Put them back as they were."
            )
        return folder

    def find(self, *names: str) -> Path:
        """Return the path of the first of these files that it has, downloading that if need be."""

        def first_in(files: Snapshot) -> Path:
            for name in names:
                if path := files.find(self.subfolder, name):
                    return path
            file = posixpath.join(self.subfolder, names[-1])
            raise HubError(f"{file} of {self.name} is missing. Download the model again.")

        return self._using(first_in)

    def check_weights_can_be_had(self) -> None:
        """Raise if its weights have yet to be downloaded, and the Hub is out of reach."""
        if self.is_folder:
            return
        if not replace(self.files(), offline=True).has_weights(self.subfolder):
            self._check_hub()

    def _check_hub(self) -> None:
        try:
            ask_about(self.name, posixpath.join(self.subfolder, CONFIG), self.revision)
        except HubUnavailableError as error:
            raise HubError(f"This machine's cache has not all of {self.name}. {error}") from error

    def _using(self, use: Callable[[Snapshot], Result]) -> Result:
        """Call `use` with a whole copy in the cache, or else with the files where they were pinned.

        The last resort is a later commit that has the same model.
        """
        files = self.files()
        if cached := self._whole_copy(files):
            with contextlib.suppress(HubError):  # A tokenizer may need a file that no digest has.
                return use(cached)
        try:
            return use(files)
        except HubError:
            if (successor := self._successor()) is None:
                raise
            return use(successor)

    def _whole_copy(self, files: Snapshot) -> Snapshot | None:
        """Return the cache's copy if it has this model's digest. It then needs no network."""
        if files.is_folder or files.offline:
            return None
        cached = replace(files, offline=True)
        if self.digest:
            is_whole = cached.digest(self.subfolder, self.tokenizer_subfolder) == self.digest
            return cached if is_whole else None
        try:  # Without a digest, the cache is trusted only for want of the Hub.
            self._check_hub()
        except HubError:
            return cached
        return None

    def _download_weights(self, files: Snapshot) -> None:
        """Fetch the files that the library will read. It would do so without a progress bar."""
        whole, index = self.weight_names
        # Of weights that are there twice, each library reads another copy.
        names = (index, whole) if self.library == "diffusers" else (whole, index)
        found = next(filter(None, (files.find(self.subfolder, each) for each in names)), None)
        if found and found.name == index:
            for shard in sorted(set(weight_map(found).values())):
                files.find(self.subfolder, shard)

    def _from_pretrained(
        self, class_name: str, subfolder: str, files: Snapshot, **options: Any
    ) -> Any:
        library = import_library(self.library)
        if not (files.is_folder or files.offline):  # Some of the library's requests wait for ever.
            self._check_hub()
        # Or else transformers asks a service on the Hub to convert a model without safetensors.
        os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "true")
        # diffusers passes this argument to the Hub's client, and the user can do nothing about it.
        warnings.filterwarnings("ignore", "The `local_dir_use_symlinks` argument is deprecated")
        options |= files.options | {"subfolder": subfolder, "trust_remote_code": False}
        with quiet(library):
            loader = getattr(library, class_name)
            try:
                return loader.from_pretrained(files.name, **options)
            except MemoryError:
                raise
            except Exception as error:  # Each kind of file has errors of its own.
                raise HubError(
                    f"{files.name} could not be loaded ({first_line(error)}). Check that its "
                    "weights and its other files are there and whole, or can be downloaded."
                ) from error

    def _successor(self) -> Snapshot | None:
        """Return the latest commit if it has the same model, as when a history was squashed."""
        if self.snapshot or self.is_folder or not self.digest:
            return None
        with contextlib.suppress(HubError):
            latest, _ = find_snapshot(self.name, None, [self.subfolder])
            is_same = latest.digest(self.subfolder, self.tokenizer_subfolder) == self.digest
            if is_same and latest.commit != self.revision:
                return latest
        return None


def import_library(name: str) -> ModuleType:
    """Import a library that a description names. A description cannot name just any module."""
    if name not in ("transformers", "diffusers", "peft", "bitsandbytes"):
        raise ModelError(f"This model needs {name}. Upgrade Tessera to open it.")
    remote_code.switch_off(name)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModelError(
            f"This model needs {name}, which is not installed. Tessera's `finetune` extra has it."
        ) from error


@contextlib.contextmanager
def quiet(library: ModuleType) -> Iterator[None]:
    """Hide a library's progress bars, and its reports of the tensors that a part does not use."""
    logging = library.utils.logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def tokenize(tokenizer: Any, captions: list[str], length: int) -> tuple[list[list[int]], int]:
    """Return unpadded ids, and how many captions had to be cut to `length`."""
    captions = [caption[:_MAX_CHARACTERS] for caption in captions]
    # One more than fits shows a caption to be too long, and only those are done again.
    ids = tokenizer(captions, truncation=True, max_length=length + 1)["input_ids"]
    long = [row for row, each in enumerate(ids) if len(each) > length]
    for row in long:
        ids[row] = tokenizer(captions[row], truncation=True, max_length=length)["input_ids"]
    return ids, len(long)
