"""A published model, which a bundle names and pins instead of holding a copy of it.

Its weights are read by its own library, from safetensors alone and with no remote code.
"""

import contextlib
import importlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import ModelError
from .hub import HubError, NoSuchModelError, Snapshot, find_snapshot, first_line

_MAX_CHARACTERS = 100_000  # Far more than fit, but a tokenizer would read them all.


@dataclass(frozen=True)
class HubRef:
    """A pinned model. `revision` says where its files are, and `digest` what they hold."""

    name: str
    """On the Hugging Face Hub, or the absolute path of a folder."""
    revision: str
    """A commit on the Hub, or a hash of the folder's files."""
    library: str
    architecture: str
    """The name of its class in that library."""
    subfolder: str = ""
    tokenizer_subfolder: str = ""
    digest: str | None = None
    """A hash of its weights and configs. A model that was keyed by its revision has none."""

    @classmethod
    def of(cls, base: Mapping[str, Any]) -> "HubRef":
        """Read the "base" or the "text_encoder" of a description."""
        return cls(**{each.name: base[each.name] for each in fields(cls) if each.name in base})

    @classmethod
    def to(
        cls,
        snapshot: Snapshot,
        library: str,
        architecture: str,
        subfolder: str,
        tokenizer_subfolder: str,
    ) -> "HubRef":
        digest = snapshot.digest(subfolder, tokenizer_subfolder)
        revision = snapshot.commit or digest
        return cls(
            snapshot.name, revision, library, architecture, subfolder, tokenizer_subfolder, digest
        )

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_absolute()

    def content(self) -> str:
        """Return its digest. If none was recorded, the files of its revision are hashed."""
        if self.digest or self.is_folder:
            return self.digest or self.revision
        snapshot, _ = find_snapshot(self.name, self.revision, [self.subfolder])
        return snapshot.digest(self.subfolder, self.tokenizer_subfolder)

    def is_same_model(self, other: "HubRef") -> bool:
        """Whether the two have the same name and the same weights and configs."""
        if replace(other, revision=self.revision, digest=self.digest) != self:
            return False
        if other.revision == self.revision:
            return True
        try:
            return other.content() == self.content()
        except NoSuchModelError:  # The commit has been deleted.
            return False

    def load_model(self, **options: Any) -> Any:
        """On the CPU."""
        options |= {"use_safetensors": True, "output_loading_info": True}
        model, loading = self.load(self.architecture, self.subfolder, **options)
        # The library would leave them random. A sentence encoder never uses its pooler.
        if missing := sorted(k for k in loading["missing_keys"] if not k.startswith("pooler.")):
            raise ModelError(
                f"{self.name} has no weights for {missing[0]} and {len(missing) - 1} more parts "
                f"of a {self.architecture}. Name a complete model."
            )
        return model.eval()

    def load(self, class_name: str, subfolder: str, **options: Any) -> Any:
        """`from_pretrained` of one of the library's classes, at the pinned revision."""
        self.check_folder()
        library = import_library(self.library)
        snapshot = Snapshot(self.name, None if self.is_folder else self.revision)
        with quiet(library):
            loader = getattr(library, class_name)
            try:
                return from_pretrained(loader, snapshot, subfolder, **options)
            except HubError:
                if (successor := self._successor()) is None:
                    raise
                return from_pretrained(loader, successor, subfolder, **options)

    def _successor(self) -> Snapshot | None:
        """The latest commit, if it has the same model. An owner may have squashed the history."""
        if self.is_folder or not self.digest:
            return None
        with contextlib.suppress(HubError):
            latest, _ = find_snapshot(self.name, None, [self.subfolder])
            is_same = latest.digest(self.subfolder, self.tokenizer_subfolder) == self.digest
            if is_same and latest.commit != self.revision:
                return latest
        return None

    def check_folder(self) -> None:
        if not self.is_folder:
            return
        subfolders = (self.subfolder, self.tokenizer_subfolder)
        if not all(Path(self.name, each).is_dir() for each in subfolders):
            raise ModelError(
                f"This model builds on the one in {self.name}, which is not on this machine. Copy "
                "it there, or put a link there to where it is now."
            )
        if Snapshot(self.name).digest(*subfolders) != self.revision:
            raise ModelError(
                f"The files in {self.name} have changed since a model was built on them, so it "
                "would draw nonsense. Put them back as they were."
            )


def from_pretrained(loader: Any, snapshot: Snapshot, subfolder: str, **options: Any) -> Any:
    """Load a model, a tokenizer or a processor with the class `loader`, running no remote code."""
    # Or else transformers asks a service on the Hub to convert a model without safetensors.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "true")
    options |= snapshot.options | {"subfolder": subfolder, "trust_remote_code": False}
    try:
        return loader.from_pretrained(snapshot.name, **options)
    except MemoryError:
        raise
    except Exception as error:  # Each kind of file has errors of its own.
        raise HubError(
            f"{snapshot.name} could not be loaded ({first_line(error)}). Check that its weights "
            "and its other files are there and whole, or can be downloaded."
        ) from error


def import_library(name: str) -> ModuleType:
    if name not in ("transformers", "diffusers", "peft"):
        raise ModelError(f"This model needs {name}. Upgrade Tessera to open it.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModelError(
            f"This model needs {name}, which is not installed. Tessera's `finetune` extra has it."
        ) from error


@contextlib.contextmanager
def quiet(library: ModuleType) -> Iterator[None]:
    """Without its progress bars, and its reports of the tensors that a part does not use."""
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
    """Unpadded ids, and how many captions had to be cut to `length`."""
    captions = [caption[:_MAX_CHARACTERS] for caption in captions]
    # One more than fits shows a caption to be too long, and only those are done again.
    ids = tokenizer(captions, truncation=True, max_length=length + 1)["input_ids"]
    long = [row for row, each in enumerate(ids) if len(each) > length]
    for row in long:
        ids[row] = tokenizer(captions[row], truncation=True, max_length=length)["input_ids"]
    return ids, len(long)
