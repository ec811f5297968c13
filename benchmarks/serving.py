"""`tessera serve` beside `mlflow models serve`, and its memory over many requests.

Both serve one exported model of the demo's size, to 16 clients that each ask for one image after
another. Its weights are random, since drawing takes as long whatever they are. Memory is measured
with the `smoke` recipe's model, which draws faster, and of which no request repeats a prompt.

    python -m benchmarks.serving [SECONDS_PER_TURN [NUM_REQUESTS]]
"""

import contextlib
import http.client
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.turns import rates, report
from flows.config import load_config
from infra.runtime import processes, telemetry
from infra.services import guard, secret
from models.io.weights import named_tensors
from models.spec import AutoencoderSpec, ModelSpec
from models.text.tokenizer import TextTokenizer
from tasks.artifacts import bundles
from tasks.demo import shapes
from tasks.inference.publishing.packaging import save_model

_NUM_CLIENTS = 16
_NUM_SAMPLES = 10
_BIN = Path(sys.executable).parent
_PROMPTS = [shapes.caption(*pair) for pair in shapes.TRAINED]
_OPENAI = "/v1/images/generations"
_MLFLOW = "/invocations"


def measure(seconds_per_turn: float = 8, num_requests: int = 10_000) -> dict[str, Any]:
    telemetry.switch_off()
    with tempfile.TemporaryDirectory() as home, processes.environment({"TESSERA_HOME": home}):
        result = _speed(_export("demo", Path(home)), seconds_per_turn)
        return result | _memory(_export("smoke", Path(home)), num_requests)


def _speed(model: Path, seconds: float) -> dict[str, Any]:
    theirs = ["mlflow", "models", "serve", "-m", str(model), "--env-manager", "local"]
    with _server("tessera", "serve", str(model)) as (ours, _), _server(*theirs) as (peer, _):

        def turn(port: int, path: str) -> Callable[[], float]:
            def images_a_second() -> float:
                started = time.perf_counter()
                count = _load(port, path, lambda _: time.perf_counter() < started + seconds)
                return count / (time.perf_counter() - started)

            return images_a_second

        turns = {
            "ours": turn(ours, _OPENAI),
            "ours, at /invocations": turn(ours, _MLFLOW),
            "mlflow models serve": turn(peer, _MLFLOW),
        }
        return report(rates(turns, 2), "mlflow models serve", "images a second")


def _memory(model: Path, num_requests: int) -> dict[str, Any]:
    """Take the server's resident size after each tenth of the requests, on each route in turn."""
    megabytes = []
    each = num_requests // _NUM_SAMPLES
    with _server("tessera", "serve", str(model)) as (port, process):
        for part in range(_NUM_SAMPLES):
            path = _MLFLOW if part in (0, 5) else _OPENAI
            _load(port, path, lambda number: number < each, first=part * each)
            megabytes.append(round(process.memory_info().rss / 1e6, 1))
    growth = round(megabytes[-1] - megabytes[1], 1)  # By then both routes have been used.
    return {"requests": num_requests, "resident_mb": megabytes, "growth_mb": growth}


def _load(port: int, path: str, goes_on: Callable[[int], bool], first: int = 0) -> int:
    """Have the clients ask while `goes_on` holds for a request's number, and count the images."""
    numbers = itertools.count()
    headers = {
        "Authorization": guard.basic_authorization(secret.credentials()),
        "Content-Type": "application/json",
    }

    def client(_: int) -> int:
        num_images = 0
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            while goes_on(number := next(numbers)):
                seed = first + number
                row = {"prompt": f"{_PROMPTS[seed % len(_PROMPTS)]} {seed}", "seed": seed}
                body = {"dataframe_records": [row]} if path == _MLFLOW else row
                connection.request("POST", path, json.dumps(body), headers)
                reply = json.load(connection.getresponse())
                num_images += len(reply["predictions" if path == _MLFLOW else "data"])
        return num_images

    with ThreadPoolExecutor(_NUM_CLIENTS) as pool:
        return sum(pool.map(client, range(_NUM_CLIENTS)))


@contextlib.contextmanager
def _server(program: str, *arguments: str) -> Iterator[tuple[int, psutil.Process]]:
    """Run a server with its defaults, and yield its port and its process once it has drawn."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [str(_BIN / program), *arguments, "--port", str(port)]
    variables = os.environ | {"PATH": f"{_BIN}{os.pathsep}{os.environ['PATH']}"}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, env=variables, stdout=log, stderr=log, start_new_session=True
        ) as server,
    ):
        try:
            while not _has_drawn(port):
                if server.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{program} did not start:\n{log.read()}")
                time.sleep(0.5)
            yield port, psutil.Process(server.pid)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def _has_drawn(port: int) -> bool:
    with contextlib.suppress(ConnectionError):
        return _load(port, _MLFLOW, lambda number: number < 1) == 1
    return False


def _export(recipe: str, home: Path) -> Path:
    """Save a recipe's model, untrained, as it would be registered."""
    config = load_config(recipe)
    autoencoder = AutoencoderSpec(config.vae.model, {"size": config.data.image_size, "channels": 3})
    text = config.dalle.text
    tokenizer = TextTokenizer.train(_PROMPTS * 2, text.vocab_size, text.max_tokens)
    length = text.max_tokens
    spec = ModelSpec(autoencoder, config.dalle.model, tokenizer.vocab_size, length, length)
    files = bundles.keep_description(autoencoder) | bundles.keep_description(spec)
    files |= bundles.keep_json({"tokenizer.json": json.loads(tokenizer.definition)})
    random = torch.Generator().manual_seed(0)
    models: dict[str, Any] = {
        "vae": autoencoder.kind.create(autoencoder),
        "transformer": spec.family.create(spec),
    }
    for part, model in models.items():
        shapes_by_name = {name: each.shape for name, each in named_tensors(model).items()}
        tensors = {n: model.initial_value(n, shape, random) for n, shape in shapes_by_name.items()}
        files |= bundles.keep_tensors(part, tensors, home / "parts")
    return save_model(files, config.sampling.as_json(), home / recipe)


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:]))))
