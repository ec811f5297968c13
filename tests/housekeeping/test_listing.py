"""`tessera models list` answers without MLflow while the registry is unchanged, and never stale."""

import json
import subprocess
import sys

import pytest

from infra import storage, tracking
from tests.support import tessera_here, tessera_json_here

pytestmark = pytest.mark.slow

_LIST = """
import atexit, sys
from flows.cli import main

atexit.register(lambda: print(sorted({"mlflow", "prefect", "numpy"} & sys.modules.keys())))
main()
"""


def test_after_a_command_the_listing_is_the_plain_one_and_imports_nothing_slow(workspace):
    tessera_here("models", "rollback", "kept")
    command = [sys.executable, "-c", _LIST, "models", "list", "kept"]
    quick = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    as_json = tessera_json_here("models", "list")
    for shown, arguments in [(quick, ["kept"]), (json.dumps(as_json) + "\n[]\n", ["--json"])]:
        (storage.home() / "cache" / "versions.json").write_text("damaged")
        assert shown == tessera_here("models", "list", *arguments).stdout + "[]\n"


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
