"""What cannot work is refused, by its cause, before any image is read."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from benchmarks.published import stand_ins
from infra.errors import UserError
from models.errors import ModelError


@pytest.fixture
def refused(in_process, images):
    def check(message, *changes, recipe="finetune"):
        with pytest.raises((UserError, ModelError), match=message):
            in_process.run(recipe, images, overrides=changes)
        assert not list(images.parent.glob("home/storage/shards/*"))

    return check


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "t5"}, "is a t5 model.*dalle.text.encoder"),
        ({"model_type": "multi_modality"}, "needs its remote code"),
        ({"_class_name": "AutoencoderKLWan"}, "is a AutoencoderKLWan model.*AutoencoderKL,"),
        ({}, "name its autoencoder.s folder"),
        ([], "cannot be read"),
    ],
)
def test_a_wrong_kind_of_model(refused, tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    refused(message, f"dalle.init=hf:{tmp_path}")


def test_pickled_weights(refused, janus, tmp_path):
    copy = shutil.copytree(janus, tmp_path / "copy")
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    refused("has no model.safetensors", f"dalle.init=hf:{copy}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.image_size=32", "set data.image_size=16"),
        ("dalle.tasks.image_to_text=1", "A Janus model cannot learn to caption"),
        ("compute={accelerator: h100, mesh: {model: 2}}", "not split along compute.mesh.model"),
    ],
)
def test_settings_that_janus_cannot_take(refused, janus, change, message):
    refused(message, f"dalle.init=hf:{janus}", change)


def test_a_text_encoder_for_janus(refused, janus):
    """It is refused before the encoder is looked for."""
    refused("reads prompts itself", f"dalle.init=hf:{janus}", "dalle.text.encoder=t5-small")


def test_too_little_memory(refused, janus, monkeypatch):
    monkeypatch.setattr("flows.planning.plan.local_memory_bytes", lambda: 2**20)
    refused("needs about .* GiB on each device", f"dalle.init=hf:{janus}")


def test_a_tokenizer_in_the_wrong_place_or_at_the_wrong_size(refused, tmp_path):
    stand_ins.random_vq_model().save_pretrained(tmp_path / "vq")
    refused("is an autoencoder alone", f"dalle.init=hf:{tmp_path}/vq")
    changes = f"vae.reuse=hf:{tmp_path}/vq", "data.image_size=30"
    refused("Set data.image_size=32", *changes, recipe="smoke")


def test_adapters_without_a_model(refused):
    refused("needs a model to adapt", "dalle.lora.rank=4", recipe="smoke")


class Hub(BaseHTTPRequestHandler):
    """Answers with the status and the header that `huggingface_hub` documents for each case."""

    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.end_headers()

    def log_message(self, *_): ...


def test_a_gated_model_an_unknown_one_and_no_network(refused, monkeypatch):
    from huggingface_hub import constants

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        path = "/{repo_id}/resolve/{revision}/{filename}"
        address = f"http://127.0.0.1:{server.server_port}{path}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address)
        refused("is gated. Accept its terms", "dalle.init=hf:some/gated")
        refused("There is no model with a config.json at some/typo", "dalle.init=hf:some/typo")
        server.shutdown()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    refused("Hub cannot be reached", "dalle.init=hf:some/model")
