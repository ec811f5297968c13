"""Models with random weights, a registry that holds them, and a real server in this process."""

import base64
import contextlib
import io
import json
import threading
import time
from dataclasses import replace

import numpy as np
import openai
import requests
import torch
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from infra import tracking
from infra.images import ImagePolicy
from infra.services import secret
from infra.tracking import registry
from models.config import ADAPTERS
from models.io import lora
from models.io.loading import trainable_generator
from models.io.weights import named_tensors
from models.tasks import TASKS
from models.text.tokenizer import TextTokenizer
from tasks.artifacts import bundles
from tasks.artifacts.stored_models import find_model
from tasks.inference.serving.server import create_server, listen
from tests.models import tiny

PROMPTS = ["a red circle", "", "a much longer prompt than the others", "a blue square"]
SIZE = (24, 16)
_TOKENIZER = TextTokenizer.train(PROMPTS * 2, 300, 12)


def write_model(folder, kind="transformer", seed=0):
    """Write a bundle that has every task of its family."""
    autoencoder = tiny.autoencoder((4, 6), stages=((1, 8), (1, 8)), levels=(5, 3, 2))
    if kind == "flow":
        spec = tiny.spec(autoencoder, kind, tiny.CONDITIONED, num_layers=1, stages=((1, 8),))
    else:
        spec = tiny.spec(autoencoder, kind, TASKS)
    spec = replace(spec, text_size=_TOKENIZER.vocab_size)
    generator = spec.family.create(spec)
    random = torch.Generator().manual_seed(seed)
    for each in generator.parameters():
        each.data.copy_(torch.randn(each.shape, generator=random) / each[0].numel() ** 0.5)
    vae = tiny.randomised(autoencoder.kind.create(autoencoder))
    files = bundles.keep_description(autoencoder) | bundles.keep_description(spec)
    files |= bundles.keep_json({"tokenizer.json": json.loads(_TOKENIZER.definition)})
    for name, model in {"vae": vae, "transformer": generator}.items():
        tensors = {key: each.detach() for key, each in named_tensors(model).items()}
        files |= bundles.keep_tensors(name, tensors, folder.with_name("parts"))
    bundles.write_bundle(files, {"steps": 4}, folder)
    return folder


def write_adapted(base, folder, rank):
    """Write a bundle of a model with random adapters."""
    stored = find_model(str(base))
    if stored.takes_any_size:
        stored = stored.for_images(ImagePolicy(32))
    spec = replace(stored.spec, lora={"rank": rank, "alpha": 2.0 * rank})
    random = torch.Generator().manual_seed(rank)
    tensors = {
        name: torch.randn(each.shape, generator=random) / 8
        for name, each in named_tensors(trainable_generator(spec)).items()
        if lora.is_adapter(name)
    }
    files = stored.files | bundles.keep_description(spec)
    files |= bundles.keep_tensors(ADAPTERS, tensors, folder.with_name("parts"))
    bundles.write_bundle(files, stored.sampling | {"steps": 2}, folder)
    return folder


def register(name, bundle):
    """Add a bundle to the registry as the next version of a model, and return that version."""
    stored = find_model(str(bundle))
    folder = bundle.with_name(f"{name}-{time.monotonic_ns()}")
    bundles.write_bundle(stored.files, stored.sampling, folder / bundles.BUNDLE_IN_MODEL)
    client = tracking.client()
    if not tracking.or_none(lambda: client.get_registered_model(name)):
        client.create_registered_model(name)
    return registry.Version.of(client.create_model_version(name, str(folder)))


class Served:
    """The clients of a server."""

    def __init__(self, url):
        self.url = url
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=secret.password(), max_retries=0)
        self.login = (secret.USER, secret.password())

    def get(self, path):
        return requests.get(self.url + path, auth=self.login)

    def post(self, path, **options):
        return requests.post(self.url + path, auth=self.login, **options)

    def health(self):
        return self.get("/health").json()

    def draw(self, prompt, n=1, **settings):
        return pixels(self.openai.images.generate(prompt=prompt, n=n, extra_body=settings))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


@contextlib.contextmanager
def served(model, batch_size=32, queue_size=64, wait=False):
    """Run on a thread all that `tessera serve` runs."""
    with (
        listen("127.0.0.1", 0) as listener,
        create_server(str(model), "127.0.0.1", "cpu", batch_size, queue_size, wait) as server,
    ):
        clients = Served(f"http://127.0.0.1:{listener.getsockname()[1]}")
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield clients
        finally:
            server.should_exit = True
            thread.join()


def opened(text):
    return Image.open(io.BytesIO(base64.b64decode(text)))


def pixels(reply):
    return np.stack([opened(each.b64_json) for each in reply.data])


def until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found
