"""`tessera models list` reads the embedded registry without MLflow, and says what MLflow would."""

import json
import subprocess
import sys

import pytest

from infra import tracking
from tasks.artifacts import versions
from tests.support import tessera_here, tessera_json_here

pytestmark = pytest.mark.slow

_LIST = """
import atexit, sys
from flows.cli import main

atexit.register(lambda: print(sorted({"mlflow", "prefect", "numpy"} & sys.modules.keys())))
main()
"""


def test_the_listing_is_the_plain_one_and_imports_nothing_slow(workspace, monkeypatch):
    tessera_here("models", "rollback", "kept")
    client = tracking.client()
    client.delete_model_version("kept", "1")
    client.set_registered_model_alias("kept", "paper", "2")
    client.register_prompt("greeting", "Hello")
    command = [sys.executable, "-c", _LIST, "models", "list", "--json"]
    quick = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    monkeypatch.setattr(versions, "embedded_versions", lambda: None)
    assert quick == tessera_here("models", "list", "--json").stdout + "[]\n"
    assert [each["aliases"] for each in json.loads(quick.splitlines()[0])["models"]] == [
        [],
        ["champion", "paper"],
        [],
    ]


def decisions():
    listed = tessera_json_here("models", "list", "kept")["models"]
    return [(each["decision"], each["aliases"]) for each in listed]


def test_the_listing_and_rollback_follow_an_alias_that_a_program_moves(workspace):
    client = tracking.client()
    replaced = ("replaced", [])
    champion = ("promoted", ["champion"])
    assert decisions() == [champion, replaced, replaced]
    client.delete_registered_model_alias("kept", "champion")
    assert decisions() == [replaced] * 3
    client.set_registered_model_alias("kept", "champion", "1")
    assert decisions() == [replaced, replaced, champion]
    client.set_registered_model_alias("kept", "champion", "2")
    assert tessera_json_here("models", "rollback", "kept") == {"champion": "models:/kept/1"}
    assert tessera_json_here("models", "rollback", "kept") == {"champion": "models:/kept/3"}
