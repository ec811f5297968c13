"""Building `tessera run` commands, and looking at what they leave."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import requests
from playwright.sync_api import Error, expect, sync_playwright

from tests.ports import free_port
from tests.support import unavailable

SETTINGS = [
    "data.eval_fraction=0.2",
    "vae.train.checkpoint_every=10",
    "dalle.train.checkpoint_every=10",
    "dalle.model.residual_dropout=0.1",
]
BRIEF = [
    "data.eval_fraction=0.2",
    "vae.train.steps=30",
    "vae.min_code_usage=0",
    "dalle.train.steps=10",
    "dalle.text.max_tokens=12",
    "evaluate.samples_per_prompt=1",
]
"""For tests that need a model, and not that it has learned anything."""
STAGES = ["shard", "train_vae", "encode", "train_dalle", "evaluate", "register"]


def command(data, *overrides, name="spine", until="register"):
    options = [part for each in [*SETTINGS, *overrides] for part in ("--set", each)]
    return ["run", "smoke", "--data", data, "--name", name, "--until", until, *options]


def ran(result):
    return [name for name, stage in result["stages"].items() if stage["status"] == "ran"]


def weights(result, stage):
    (file,) = Path(result["stages"][stage]["uri"]).glob("*.safetensors")
    return file.read_bytes()


def survivors(mark):
    """Processes that inherited the mark and are still there after a moment."""
    found = [p for p in psutil.process_iter(["environ"]) if mark in (p.info["environ"] or {})]
    alive = psutil.wait_procs(found, timeout=20)[1]
    return [process.cmdline() for process in alive if process.status() != psutil.STATUS_ZOMBIE]


@contextlib.contextmanager
def serving(arguments, path, log, port=None, **options):
    """Run a server with `--port` added, and give its address once `path` answers."""
    port = port or free_port()
    url, arguments = f"http://127.0.0.1:{port}", [*map(str, arguments), "--port", str(port)]
    with (
        log.open("w") as output,
        subprocess.Popen(
            arguments, stdout=output, stderr=output, start_new_session=True, **options
        ) as server,
    ):
        try:
            while not _answers(url + path):
                assert server.poll() is None, log.read_text()
                time.sleep(0.2)
            yield url
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


@contextlib.contextmanager
def chromium(**options):
    """A page in a browser that can reach loopback alone."""
    with sync_playwright() as playwright:
        try:
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"),
                args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
            )
        except Error:
            unavailable("Chromium is not installed. Run: playwright install chromium")
        expect.set_options(timeout=60_000)
        yield browser.new_page(**options)


def assert_refuses_foreign_pages(url, **options):
    """`url` answers a script and the server's own page, and nothing from another site."""
    own = "/".join(url.split("/")[:3])
    assert requests.get(url, **options).ok
    assert requests.get(url, headers={"Origin": own}, **options).ok
    for headers in (
        {"Origin": "https://example.com"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "example.com"},
    ):
        for method in ("GET", "POST"):
            response = requests.request(method, url, headers=headers, **options)
            assert response.status_code == 403, (method, headers)


def _answers(url):
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(url).status_code in (200, 401)
