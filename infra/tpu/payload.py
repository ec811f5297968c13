"""What a VM installs: the code that is running here, and the packages at their versions here."""

import gzip
import io
import tarfile
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from infra.errors import UserError, missing_extra
from infra.installation import DISTRIBUTION, command_for_extra
from infra.runtime import code

_ONLY_FOR_FLOWS = {"mlflow", "prefect", "pydantic", "ray", "tensorboardX", "typer"}
_ONLY_FOR_FLOWS |= {"cloudpickle", "coolname", "fastapi", "pic-scale", "usearch", "uvicorn"}
_ALSO_NEEDED = ("gcsfs", "torch-xla", "jax")  # Installed here, so that their own needs get pins.
_FOR_PUBLISHED_MODELS = ("diffusers", "peft", "sentencepiece", "transformers")  # If they are here.
_XLA_EXTRAS = ("tpu", "pallas")  # libtpu, and JAX for the flash attention kernel.


def archive() -> bytes:
    """Return a tar.gz of our packages and `requirements.txt`.

    The same code gives the same bytes.
    """
    files = {"requirements.txt": "".join(f"{pin}\n" for pin in requirements()).encode()}
    files |= code.files()
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return gzip.compress(buffer.getvalue(), mtime=0)


def requirements() -> list[str]:
    """Return `name==version` for all that a job may import, and for what that needs in turn."""
    if missing := [name for name in _ALSO_NEEDED if _version(name) is None]:
        raise missing_extra(missing[0], "tpu")
    own = [each for each in _needs(DISTRIBUTION) if each.name not in _ONLY_FOR_FLOWS]
    waiting = own + [Requirement(name) for name in (*_ALSO_NEEDED, *_FOR_PUBLISHED_MODELS)]
    pins: dict[str, str] = {}
    seen = set()
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        if version := _version(name):
            pins[name] = version
            for extra in {"", *requirement.extras}:
                if (name, extra) not in seen:
                    seen.add((name, extra))
                    waiting += _needs(name, extra)
    _check_pair(pins["torch"], pins["torch-xla"])
    # These need not be installed here, but torch-xla names the exact versions that it works with.
    for extra in _XLA_EXTRAS:
        for requirement in _needs("torch-xla", extra):
            exact = [each.version for each in requirement.specifier if each.operator == "=="]
            if exact:
                pins[canonicalize_name(requirement.name)] = exact[0]
    return [f"{name}=={version}" for name, version in sorted(pins.items())]


def _version(name: str) -> str | None:
    """Return the installed version, without a part such as +cpu that the default index lacks."""
    try:
        return metadata.version(name).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def _needs(name: str, extra: str = "") -> list[Requirement]:
    """Return what an installed package requires on this platform, with one of its extras."""
    declared = map(Requirement, metadata.requires(name) or [])
    return [r for r in declared if r.marker is None or r.marker.evaluate({"extra": extra})]


def _check_pair(torch: str, xla: str) -> None:
    if torch.split(".")[:2] != xla.split(".")[:2]:
        raise UserError(
            f"The VMs get the versions installed here, but torch-xla {xla} does not work with "
            f"torch {torch}. Run: {command_for_extra('tpu')}"
        )
