"""The alias moves, a version is broken, the registry goes away, and the server is told to stop."""

import contextlib
import itertools
import json
import signal
import socket
import subprocess
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
import requests

from infra import tracking
from infra.tracking import registry
from tasks import load_bundle
from tasks.inference.serving import following
from tasks.inference.serving.versions import ServedModel
from tests.serving.support import PROMPTS, Served, opened, pixels, register, served, until
from tests.support import TESSERA, tessera_here

PROMPT = PROMPTS[0]


def two_versions(name, bundle_folder):
    """Register two models that draw differently, of which the first is the champion."""
    first, second = (register(name, bundle_folder(seed=seed)) for seed in (0, 1))
    registry.promote(first)
    return first, second


def wait_until_served(server, version):
    until(lambda: server.health()["model"] == version.uri)


@pytest.mark.slow
def test_the_command_serves_through_a_promotion_a_rollback_and_sigterm(bundle_folder):
    first, second = two_versions("loaded", bundle_folder)
    seeds = range(6)
    expected = {}
    for version in (first, second):
        bundle = load_bundle(version.uri, "cpu")
        expected[version.uri] = [np.stack(bundle.generate(PROMPT, 2, seed=s)) for s in seeds]
    assert not np.array_equal(*expected.values())
    seen = {seed: [] for seed in seeds}
    stop = threading.Event()

    def keep_asking(server, seed):
        while not stop.is_set():
            raw = server.openai.images.with_raw_response.generate(
                model="loaded", prompt=PROMPT, n=2, extra_body={"seed": seed}
            )
            version = raw.headers["X-Tessera-Model"]
            reply = raw.parse()
            assert np.array_equal(pixels(reply), expected[version][seed])
            for each in reply.data:
                assert json.loads(opened(each.b64_json).info["tessera"])["model"] == version
            seen[seed].append(version)

    def wait_until_all_get(version, clients):
        latest = [version.uri]
        until(
            lambda: any(c.done() for c in clients) or all(v[-1:] == latest for v in seen.values())
        )

    command = [TESSERA, "serve", "models:/loaded@champion", "--port", "0", "--device", "cpu"]
    with contextlib.ExitStack() as stack:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = stack.enter_context(subprocess.Popen(command, **pipes))
        stack.callback(process.kill)
        server = Served(process.stdout.readline().split()[-1])
        pool = stack.enter_context(ThreadPoolExecutor(len(seeds)))
        stack.callback(stop.set)
        clients = [pool.submit(keep_asking, server, seed) for seed in seeds]
        wait_until_all_get(first, clients)
        registry.promote(second)
        wait_until_all_get(second, clients)
        registry.roll_back("loaded")
        wait_until_all_get(first, clients)
        stop.set()
        for client in clients:
            client.result()
        for versions in seen.values():
            changes = [version for version, _ in itertools.groupby(versions)]
            assert changes == [first.uri, second.uri, first.uri]

        # This request is accepted before the signal, and has yet to send the end of its body.
        may_finish = threading.Event()
        stack.callback(may_finish.set)

        def body():
            yield b'{"prompt": "a cat", '
            may_finish.wait()
            yield b'"n": 10}'

        last = pool.submit(server.post, "/v1/images/generations", data=body())
        until(lambda: server.metric("tessera_requests_in_progress") == 1)
        process.send_signal(signal.SIGTERM)
        until(lambda: not accepts_connections(server))
        may_finish.set()
        assert len(last.result().json()["data"]) == 10
        assert process.wait(120) == 0
        log = process.stderr.read()
        assert "Traceback" not in log and server.login[1] not in log + process.stdout.read()


def accepts_connections(server):
    with contextlib.suppress(requests.ConnectionError):
        return server.get("/live").ok


def test_a_version_that_will_not_load_leaves_the_old_one_until_it_is_mended(bundle_folder, quickly):
    first, second = two_versions("broken", bundle_folder)
    weights = next(Path(registry.location(second)).rglob("transformer-*.safetensors"))
    content = weights.read_bytes()
    weights.write_bytes(content[::-1])
    with served("models:/broken@champion") as server:
        before = server.draw(PROMPT, seed=0)
        registry.promote(second)
        (problem,) = until(lambda: server.health()["problems"])
        assert second.uri in problem and "checksum" in problem
        anonymous = requests.get(f"{server.url}/health")
        assert (anonymous.status_code, anonymous.json()) == (200, {"status": "degraded"})
        assert server.metric("tessera_model_stale") == 1
        assert server.metric("tessera_model_loads_total", result="failed") >= 1
        assert np.array_equal(server.draw(PROMPT, seed=0), before)

        registry.roll_back("broken")
        until(lambda: server.health()["status"] == "ok")
        assert server.health()["model"] == first.uri
        registry.promote(second)
        until(lambda: server.health()["problems"])
        weights.write_bytes(content)
        wait_until_served(server, second)
        assert server.health()["status"] == "ok"


def test_a_version_that_cannot_draw_is_never_served(bundle_folder, quickly):
    first, second = two_versions("mute", bundle_folder)
    with served("models:/mute@champion") as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr("models.bundle.Bundle.generate", lambda *_, **__: 1 / 0)
        registry.promote(second)
        assert "division by zero" in until(lambda: server.health()["problems"])[0]
        assert server.openai.images.generate(prompt=PROMPT).model == first.uri


@pytest.mark.parametrize("hangs", [False, True])
def test_a_registry_that_is_away_leaves_the_old_one(bundle_folder, quickly, monkeypatch, hangs):
    first, second = two_versions(f"away-{hangs}", bundle_folder)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr(following, "MAX_UNANSWERED_LOOKS", 1000)  # A slow machine makes more.
    with served(f"models:/{first.name}@champion") as server, socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if hangs:
            silent.listen()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
            patch.setattr(following, "SECONDS_TO_ANSWER", 0.5 if hangs else 60)
            reason = "has not answered" if hangs else "does not answer"
            until(lambda: reason in str(server.health()["problems"]))
            assert server.health()["status"] == "degraded"
            assert server.openai.images.generate(prompt=PROMPT).model == first.uri
        registry.promote(second)
        wait_until_served(server, second)  # The look that hangs has still had no answer.
        until(lambda: server.health()["status"] == "ok")


def test_a_stalled_download_is_reported_and_delays_no_other(bundle_folder, quickly, monkeypatch):
    _, second = two_versions("stalled", bundle_folder)
    third = register("stalled", bundle_folder("flow"))
    released = threading.Event()
    find_model = following.find_model

    def stalling(name):
        assert name != second.uri or released.wait(120)
        return find_model(name)

    monkeypatch.setattr(following, "find_model", stalling)
    with served("models:/stalled@champion") as server:
        registry.promote(second)
        until(lambda: server.health()["loading"] == [second.uri])
        assert server.health()["status"] == "ok"
        monkeypatch.setattr(following, "SECONDS_TO_LOAD", 0)
        assert server.health()["problems"] == [f"{second.uri} has been loading for over 0 s."]
        assert server.metric("tessera_model_stale") == 1
        registry.promote(third)
        wait_until_served(server, third)
        until(lambda: server.health()["status"] == "ok")
        released.set()
        until(lambda: not server.health()["loading"])
        assert server.openai.images.generate(prompt=PROMPT).model == third.uri


def test_with_wait_it_comes_up_before_any_champion(bundle_folder, quickly, monkeypatch):
    alive = weakref.WeakSet()
    load = ServedModel.load
    monkeypatch.setattr(ServedModel, "load", lambda m, device: alive.add(m) or load(m, device))
    with served("models:/awaited@champion", wait=True) as server:
        assert "has no models:/awaited@champion" in until(lambda: server.health()["problems"])[0]
        assert [server.get(path).status_code for path in ("/live", "/health")] == [200, 503]
        assert list(server.openai.models.list()) == []
        with pytest.raises(openai.InternalServerError, match="No model is served yet"):
            server.draw(PROMPT)
        first, second = two_versions("awaited", bundle_folder)
        wait_until_served(server, first)
        server.draw(PROMPT)
        registry.promote(second)
        wait_until_served(server, second)
        until(lambda: [each.uri for each in alive] == [second.uri])  # The old one has been freed.

        tracking.client().delete_registered_model_alias("awaited", "champion")
        until(lambda: server.health()["status"] == "degraded")
        assert server.openai.images.generate(prompt=PROMPT).model == second.uri


def test_a_mistake_stops_the_command_with_its_remedy(bundle_folder, tmp_path):
    folder = bundle_folder()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in [
            (["models:/misspelt@champion", "--port", 0], "has no models:/misspelt@champion"),
            ([tmp_path, "--port", 0], "There is no model at"),
            ([folder, "--port", 0, "--device", "xla"], "Serve on cpu"),
            ([folder, "--port", 0, "--device", "abacus"], "not available"),
            ([folder, "--port", taken.getsockname()[1]], "Choose another --port"),
        ]:
            assert message in tessera_here("serve", *arguments, status=2).stderr
