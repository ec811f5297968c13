"""A Hub that is silent, refuses requests or breaks off a download, and code that it offers."""

import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from infra.errors import UserError
from models.io import hub_client
from models.io.hub import Snapshot, find_snapshot
from models.io.hub_client import HubError
from models.io.published import HubRef
from tasks.artifacts.pinning.pretrained import pin_transformers
from tasks.artifacts.stored_models import find_model
from tasks.stages.train_dalle.tokenizer import fetch_tokenizer
from tests.published.hub import serving

NAME = "org/janus"


@pytest.fixture
def hub(janus, monkeypatch, tmp_path):
    monkeypatch.setenv("TESSERA_HOME", str(tmp_path / "home"))
    without_sleep = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
    for module in ("utils._http", "file_download"):
        monkeypatch.setattr(f"huggingface_hub.{module}.time", without_sleep)
    monkeypatch.setattr(hub_client, "time", without_sleep)
    with serving(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(NAME, janus)
        yield hub


def pinned():
    return pin_transformers(NAME, None, {"janus": "JanusForConditionalGeneration"})


def test_a_silent_hub_is_waited_for_once_by_a_run_and_its_children(hub, monkeypatch, tmp_path):
    before = find_model(f"hf:{NAME}").uri
    hub.answers.clear()
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    assert find_model(f"hf:{NAME}").uri == before

    hub.answers.set()  # Whatever still asked would now find no such model.
    with pytest.raises(UserError, match=r"org/judge is neither.*cannot be reached \(\w*Timeout"):
        pin_transformers("org/judge", None, {})
    with pytest.raises(UserError, match="cannot be reached"):
        fetch_tokenizer("org/words", str(tmp_path))
    script = "from models.io.hub import find_snapshot; find_snapshot('org/judge', None, [''])"
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "cannot be reached" in child.stderr

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 600)
    monkeypatch.setattr(hub_client.time, "time", lambda: time.time() + 600)
    assert not find_snapshot(NAME, None, [""])[0].offline


def test_a_stored_reference_with_a_whole_copy_asks_nothing(hub):
    stored = HubRef.of(pinned().as_json())
    stored.load_model()
    hub.num_requests = 0
    stored.load_model()
    assert stored.load_tokenizer()("a cat").input_ids
    assert stored.read_json("1_Pooling/config.json") == {}
    assert hub.num_requests == 0


def test_a_judge_whose_weights_are_not_cached_is_refused_before_it_is_needed(hub):
    stored = HubRef.of(pinned().as_json())
    hub.status = 503
    with pytest.raises(UserError, match=r"cache has not all of org/janus.*HTTP 503"):
        pinned()
    with pytest.raises(HubError, match="HTTP 503"):
        stored.load_tokenizer()


@pytest.mark.parametrize(
    ("status", "token", "message"),
    [
        (429, "", r"too many requests from here \(HTTP 429\)"),
        (401, "hf_expired", r"refuses the token \(HTTP 401\)"),
        (401, "", "There is no model.*A private one needs HF_TOKEN"),
        (502, "", "answers with HTTP 502"),
    ],
)
def test_a_refusal_is_named(hub, monkeypatch, tmp_path, status, token, message):
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    hub.status = status
    with pytest.raises(UserError, match=message):
        find_model(f"hf:{NAME}")


def test_a_pull_request_is_a_revision(hub):
    (first,) = hub.history[NAME]
    hub.refs["refs/pr/1"] = first
    hub.edit_cards()
    for hub.status in (None, 503):
        assert find_model(f"hf:{NAME}@refs/pr/1").uri == f"hf:{NAME}@{first}"
    hub.status = None
    with pytest.raises(UserError, match="at org/janus@refs/pr/2"):
        find_model(f"hf:{NAME}@refs/pr/2")


def test_a_download_that_is_cut_off_leaves_no_part_of_a_file(hub, janus, monkeypatch, capsys):
    monkeypatch.setattr(hub_client, "_LARGE_BYTES", 10**4)
    files = Snapshot(NAME, *hub.history[NAME])
    hub.cuts["model.safetensors"] = 100
    with pytest.raises(HubError, match=r"model\.safetensors of org/janus could not be fetched"):
        files.find("model.safetensors")
    hub.cuts["model.safetensors"] = 1
    expected = (janus / "model.safetensors").read_bytes()
    assert files.find("model.safetensors").read_bytes() == expected
    assert "Downloading model.safetensors of org/janus" in capsys.readouterr().err


_IMPORT = """
import json, os, sys, torch
from models.io.published import import_library

# bitsandbytes fetches its kernel only on a processor with these instructions.
class Pretender:
    def find_spec(self, name, path=None, target=None):
        if name == "bitsandbytes.backends.cpu.ops":
            sys.modules["bitsandbytes.functional"].has_avx512bf16 = lambda: True
sys.meta_path.insert(0, Pretender())
import_library("bitsandbytes")
print(json.dumps(["kernels" in sys.modules, os.environ["USE_HUB_KERNELS"]]))
import kernels
"""


@pytest.mark.slow
def test_importing_bitsandbytes_neither_fetches_code_nor_speaks_of_it(hub):
    env = {name: value for name, value in os.environ.items() if name != "USE_HUB_KERNELS"}
    child = subprocess.run([sys.executable, "-c", _IMPORT], capture_output=True, text=True, env=env)
    assert (child.returncode, hub.num_requests) == (0, 0)
    assert "kernels" not in child.stderr
    assert json.loads(child.stdout) == [False, "0"]
