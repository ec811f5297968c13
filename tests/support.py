"""Helpers that several test folders share."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from flows.cli import main

TESSERA = str(Path(sys.executable).with_name("tessera"))


def environment(changes):
    return os.environ | {name: str(value) for name, value in changes.items()}


def tessera(*arguments, env=None, cwd=None, status=0, input=None):
    """Run the installed command as a user would, and check how it exits."""
    result = subprocess.run(
        [TESSERA, *map(str, arguments)],
        env=environment(env or {}),
        cwd=cwd,
        capture_output=True,
        text=True,
        input=input,
    )
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def tessera_json(*arguments, **options):
    return json.loads(tessera(*arguments, "--json", **options).stdout)


def tessera_here(*arguments, env=None, status=0):
    """The command in this process, which spares seconds of imports.

    It is for further calls of a command that some test also runs with `tessera`, since only a new
    process shows a missing import. What its children print is not in the result.
    """
    stdout = io.StringIO()
    stderr = io.StringIO()
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with (
            mock.patch.object(sys, "argv", [TESSERA, *map(str, arguments)]),
            mock.patch.dict(os.environ, environment(env or {})),
            contextlib.redirect_stdout(stdout),
            contextlib.redirect_stderr(stderr),
            pytest.raises(SystemExit) as ended,
        ):
            main()
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert ended.value.code == status, stderr.getvalue()
    return SimpleNamespace(stdout=stdout.getvalue(), stderr=stderr.getvalue())


def tessera_json_here(*arguments, **options):
    return json.loads(tessera_here(*arguments, "--json", **options).stdout)


# File by file, as the product fetches. `snapshot_download` also lists a commit, which a mirror of
# the Hub may be unable to do.
_DOWNLOAD = """
import fnmatch, pathlib, sys
from huggingface_hub import hf_hub_download, list_repo_files

name, *patterns = sys.argv[1:]
listed, commit = list_repo_files(name), None
for file in {each for pattern in patterns for each in fnmatch.filter(listed, pattern)}:
    folder = pathlib.Path(hf_hub_download(name, file, revision=commit)).parents[file.count("/")]
    commit = folder.name
print(folder)
"""


def hub_model(name, patterns=("*.json", "*.txt", "*.model", "model.safetensors")):
    """The local folder of a Hugging Face model, fetched outside the loopback guard."""
    result = subprocess.run(
        [sys.executable, "-c", _DOWNLOAD, name, *patterns],
        env=os.environ | {"TESSERA_TEST_CONNECTIONS": ""},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        unavailable(f"{name} could not be downloaded: {result.stderr[-300:]}")
    return Path(result.stdout.strip())


def unavailable(reason):
    """Skip a test that needs a download or a browser. In CI, fail it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
