"""Helpers that several test folders share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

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


def hub_model(name, patterns=("*.json", "*.txt", "*.model", "model.safetensors")):
    """The local folder of a Hugging Face model, fetched outside the loopback guard."""
    script = (
        "import sys; from huggingface_hub import snapshot_download;"
        "print(snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, name, *patterns],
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
