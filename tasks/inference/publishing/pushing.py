"""Uploading an exported folder to the Hugging Face Hub, privately unless told otherwise."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, errors, get_token
from huggingface_hub.utils import validate_repo_id

from infra.errors import InterruptedRunError, UserError
from infra.progress import console
from infra.tracking import registry
from models.io.hub_client import first_line

_LOG_IN = "Run `hf auth login` or set HF_TOKEN, with a token that may write."
# An earlier export's files would mix with this one's. Any others are somebody's own, and stay.
_REPLACED = [
    *("transformer.json", "transformer.pin.json", "transformer.index.json"),
    *("vae.json", "vae.pin.json", "vae.index.json", "transformer-lora.index.json"),
    *(f"{name}-{'[0-9]' * 5}.safetensors" for name in ("transformer", "transformer-lora", "vae")),
    *("bundle.json", "caveats.json", "MLmodel", "code/tessera_*"),
    *("samples.png", "pytorch_lora_weights.safetensors"),
]


@dataclass(frozen=True)
class Repository:
    name: str
    """OWNER/NAME."""
    is_public: bool

    @classmethod
    def checked(cls, name: str, is_public: bool) -> "Repository":
        """Find out whether a push could work, before the export is made. Nothing is created."""
        try:
            validate_repo_id(name)
        except errors.HFValidationError:
            raise UserError(f"--push takes NAME or OWNER/NAME on the Hub, not {name}.") from None
        if not get_token():
            raise UserError(f"Pushing needs a token for the Hugging Face Hub. {_LOG_IN}")
        with _explaining(name):
            user = HfApi().whoami()["name"]
        repository = cls(name if "/" in name else f"{user}/{name}", is_public)
        with _explaining(repository.name), contextlib.suppress(errors.RepositoryNotFoundError):
            repository._check_visibility()
        return repository

    def push(self, folder: Path, model: str) -> str:
        """Upload the folder in place of any earlier export, and return the repository's address."""
        api = HfApi()
        # A model that is not a version is named by a path or a bucket, which is nobody's business.
        message = f"Upload {model if registry.is_registry_uri(model) else 'a model'}"
        with _explaining(self.name):
            url = api.create_repo(self.name, private=not self.is_public, exist_ok=True)
            files = self._check_visibility()  # Somebody may have made it in the meantime.
            console.print(f"Uploading to {url}.")
            api.upload_folder(
                repo_id=self.name,
                folder_path=folder,
                commit_message=message,
                delete_patterns=_REPLACED if "bundle.json" in files else None,
            )
        return str(url)

    def _check_visibility(self) -> list[str]:
        """Refuse a repository that is not as public or as private as was asked. List its files."""
        info = HfApi().model_info(self.name)
        if not info.private and not self.is_public:
            raise UserError(
                f"{self.name} exists and is public, so nothing was uploaded. Add --public to "
                "publish there, or choose another name."
            )
        if info.private and self.is_public:
            raise UserError(
                f"{self.name} exists and is private, and making it public would publish its whole "
                "history. Do that on the Hub, or leave out --public."
            )
        return [each.rfilename for each in info.siblings or ()]


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    """Turn the client's errors into ours."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The client, its HTTP library and Xet each have their own.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status == 401:
            raise UserError(f"The Hugging Face Hub refuses the token. {_LOG_IN}") from None
        if status == 403:
            why = getattr(error, "server_message", None) or "HTTP 403"
            raise UserError(f"The Hub forbids writing to {name} ({why}). {_LOG_IN}") from None
        raise InterruptedRunError(
            f"{name} could not be pushed ({first_line(error)}). Check the network, HF_ENDPOINT "
            "and HF_HUB_OFFLINE, and run the same again."
        ) from error
