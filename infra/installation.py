"""How Tessera was installed here, and so how to add to it."""

import json
import shlex
import sys
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

DISTRIBUTION = "tessera-dalle"


def command_for_extra(extra: str) -> str:
    """Return the shell command that adds an extra to this installation.

    The command names where this copy came from, since a package index may have another project of
    the same name.
    """
    try:
        record = metadata.distribution(DISTRIBUTION).read_text("direct_url.json")
    except metadata.PackageNotFoundError:
        record = None
    origin = json.loads(record or "{}")
    url = origin.get("url", "")
    requirement = [f"{DISTRIBUTION}[{extra}]"]
    if origin.get("dir_info", {}).get("editable"):
        folder = Path(unquote(urlsplit(url).path))
        if Path(sys.prefix).resolve() == (folder / ".venv").resolve():
            return shlex.join(["make", "-C", str(folder), "install", f"EXTRAS={extra}"])
        requirement = ["-e", f"{folder}[{extra}]"]
    elif vcs := origin.get("vcs_info"):
        requirement[0] += f" @ {vcs['vcs']}+{url}@{vcs['commit_id']}"
    elif url:
        requirement[0] += f" @ {url}"
    # Not by `find_spec`, at which setuptools gives up the distutils that torch.compile needs.
    if any(metadata.distributions(name="pip")):
        return shlex.join([sys.executable, "-m", "pip", "install", *requirement])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *requirement])
