"""Requests that arrive together, too many of them, and clients that leave."""

import contextlib
import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from infra.images import encode_png
from infra.services import secret
from models.generators.flow.sampling import FlowSampler
from models.generators.transformer.model import Transformer
from models.generators.transformer.sampling import TransformerSampler
from tasks import load_bundle
from tasks.inference.serving.scheduler import Scheduler
from tests.serving.support import PROMPTS, pixels, served, until


class Held:
    """Keeps the model's thread in its next batch, so that requests pile up behind that."""

    def __init__(self, patch):
        self.batches = []
        self.released = threading.Event()
        self.fails_above = 1000
        self._queues = []
        answer = Scheduler.answer

        def note_the_queue(scheduler, *arguments, **options):
            self._queues.append(scheduler)
            return answer(scheduler, *arguments, **options)

        patch.setattr(Scheduler, "answer", note_the_queue)
        for sampler in (TransformerSampler, FlowSampler):
            patch.setattr(sampler, "images", self._holding(sampler.images))

    def _holding(self, images):
        def held(sampler, examples, *rest):
            released = self.released
            self.batches.append(len(examples))
            assert released.wait(120)
            if len(examples) > self.fails_above:
                raise RuntimeError("out of memory")
            return images(sampler, examples, *rest)

        return held

    def wait_for_queue(self, length):
        until(lambda: self.batches and self._queues[-1].num_waiting == length)

    def together(self, server, calls):
        """Make calls that all wait in the queue at once, and return their futures."""
        with ThreadPoolExecutor(len(calls) + 1) as pool:
            pool.submit(server.draw, "the first")
            self.wait_for_queue(0)
            futures = [pool.submit(call) for call in calls]
            self.wait_for_queue(len(calls))
            self.released.set()
        return futures


@contextlib.contextmanager
def holding(folder, **options):
    with served(folder, **options) as server, pytest.MonkeyPatch.context() as patch:
        held = Held(patch)
        try:
            yield server, held
        finally:
            held.released.set()


def send(server, path="/v1/images/generations", body=None):
    """Send a request, and return its connection without waiting for the reply."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    headers = {"Authorization": f"Bearer {secret.password()}", "Content-Type": "application/json"}
    connection.request("POST", path, json.dumps(body or {"prompt": "a cat"}), headers)
    return connection


def differences(drawn, expected):
    return np.abs(drawn.astype(int) - np.stack(expected)).max()


@pytest.mark.parametrize("kind", ["transformer", "flow"])
def test_requests_share_batches_and_each_gets_what_it_would_alone(bundle_folder, kind):
    asked = [(prompt, 1 + seed % 2, {"seed": seed}) for seed, prompt in enumerate(PROMPTS * 2)]
    asked += [(PROMPTS[0], 1, {"seed": 1, "negative_prompt": PROMPTS[3]})]
    asked += [(prompt, 1, {"seed": 1, "guidance": 1.5}) for prompt in (PROMPTS[0], PROMPTS[2])]
    bundle = load_bundle(bundle_folder(kind), "cpu")
    alone = [bundle.generate(prompt, n, **settings) for prompt, n, settings in asked]
    with holding(bundle_folder(kind)) as (server, held):
        calls = [lambda each=each: server.draw(*each[:2], **each[2]) for each in asked]
        futures = held.together(server, calls)
    # After the first come those with other guidance, those without text, and all the rest.
    assert sorted(held.batches) == [1, 2, 4, 9]
    assert [differences(f.result(), own) for f, own in zip(futures, alone, strict=True)] == [0] * 11
    assert len({image.tobytes() for images in alone for image in images}) > 10


def test_edits_share_a_batch_and_a_bad_one_fails_alone(bundle_folder):
    random = np.random.default_rng(0)
    files = []
    for columns in (4, 12, 20):
        image = random.integers(1, 256, (16, 24, 4), np.uint8) | np.uint8([0, 0, 0, 255])
        image[:, :columns, 3] = 0
        files.append((encode_png(image), np.uint8(255) - image[..., 3]))
    bundle = load_bundle(bundle_folder("flow"), "cpu")
    alone = [bundle.generate("a cat", seed=2, image=file, mask=mask) for file, mask in files]
    with holding(bundle_folder("flow")) as (server, held):

        def edit(file, mask):
            options = {"image": ("a", file), "mask": ("b", mask), "extra_body": {"seed": 2}}
            return lambda: pixels(server.openai.images.edit(prompt="a cat", **options))

        square = encode_png(np.zeros((8, 8, 4), np.uint8))
        calls = [edit(files[0][0], square), *(edit(file, file) for file, _ in files)]
        bad, *good = held.together(server, calls)
    assert "same proportions" in bad.exception().message
    assert held.batches == [1, 3]
    assert [differences(f.result(), own) for f, own in zip(good, alone, strict=True)] == [0] * 3


def test_the_rows_of_invocations_share_batches_of_a_bounded_size(bundle_folder):
    with holding(bundle_folder(), batch_size=4) as (server, held):
        held.released.set()
        rows = [{"prompt": "a cat", "seed": seed} for seed in range(6)]
        assert server.post("/invocations", json={"dataframe_records": rows}).ok
        assert len(server.draw("a cat", 9)) == 9
    assert held.batches == [4, 2, 4, 4, 1]


def test_a_batch_that_fails_is_drawn_one_request_at_a_time(bundle_folder):
    with holding(bundle_folder()) as (server, held):
        held.fails_above = 1
        futures = held.together(server, [lambda: server.draw("a cat")] * 3)
        assert [len(each.result()) for each in futures] == [1, 1, 1]
        with pytest.raises(openai.InternalServerError):
            server.draw("a cat", 2)
        body = {"dataframe_records": [{"prompt": "a cat"}], "params": {"count": 2}}
        assert server.post("/invocations", json=body).json()["error_code"] == "INTERNAL_ERROR"
        assert server.health()["problems"] == ["The last request failed: out of memory"]
        server.draw("a cat")
        assert server.health()["status"] == "ok"


def test_a_full_queue_answers_429_and_clients_that_leave_free_their_places(bundle_folder):
    with holding(bundle_folder(), queue_size=4) as (server, held):
        first = send(server)
        held.wait_for_queue(0)
        rows = {"dataframe_records": [{"prompt": "a cat"}] * 5}
        leaving = [send(server), send(server, "/invocations", rows)]
        staying = send(server)
        held.wait_for_queue(7)
        with pytest.raises(openai.RateLimitError) as refused:
            server.draw("one too many")
        assert refused.value.response.headers["Retry-After"] == "1"
        assert server.post("/invocations", json=rows).status_code == 429
        assert server.health()["status"] == "ok"
        for connection in leaving:
            connection.close()
        held.wait_for_queue(1)
        until(lambda: server.metric("tessera_requests_total", status="499") == 2)
        assert server.metric("tessera_requests_in_progress") == 2
        held.released.set()
        assert [each.getresponse().status for each in (first, staying)] == [200, 200]
    assert held.batches == [1, 1]


def test_a_drawing_stops_once_nobody_waits_for_it(bundle_folder, monkeypatch):
    tokens = []
    next_logits = Transformer.next_logits
    with holding(bundle_folder()) as (server, held):
        monkeypatch.setattr(
            Transformer, "next_logits", lambda *given: tokens.append(1) or next_logits(*given)
        )
        connection = send(server)
        held.wait_for_queue(0)
        connection.close()
        until(lambda: server.metric("tessera_requests_total", status="499"))
        held.released.set()
        server.draw("the next")
    assert 24 < len(tokens) <= 24 + 2  # An image has 24 codes.


def test_a_request_that_was_refused_keeps_no_batch_going(bundle_folder):
    body = {"prompt": "a cat", "guidance": 1}
    with holding(bundle_folder()) as (server, held):
        first = send(server)
        held.wait_for_queue(0)
        refused = send(server, body=body | {"negative_prompt": "a dog"})  # It needs guidance.
        leaving = send(server, body=body)
        held.wait_for_queue(2)
        released = held.released
        held.released = threading.Event()  # This holds the batch of those two.
        released.set()
        assert [each.getresponse().status for each in (first, refused)] == [200, 400]
        leaving.close()
        until(lambda: server.metric("tessera_requests_total", status="499"))
        held.released.set()
        server.draw("the next")
        assert held.batches == [1, 1, 1]
        assert server.metric("tessera_batch_images_sum") == 2
