"""The server as the `openai` client, MLflow's clients and Prometheus meet it."""

import base64
import io
import json

import numpy as np
import openai
import pytest
import requests
from PIL import ExifTags, Image

from infra.images import encode_png
from models.request import GenerateRequest
from tasks import load_bundle
from tasks.artifacts.stored_models import find_model
from tasks.inference.origins import Origin
from tasks.inference.publishing.packaging import save_model
from tasks.inference.serving import routes
from tests.flows.support import assert_refuses_foreign_pages
from tests.serving.support import SIZE, opened, pixels, register, served
from tests.support import tessera_json_here

PROMPT = "a red circle"
PHOTO = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
LEFT_HALF = np.broadcast_to(np.arange(48) < 24, (32, 48))
FILE = encode_png(PHOTO)
WITH_A_HOLE = encode_png(np.dstack([PHOTO, np.where(LEFT_HALF, 0, 255).astype(np.uint8)]))
IN_BASE64 = base64.b64encode(FILE).decode()


@pytest.fixture(scope="module")
def uri(bundle_folder):
    return register("routes", bundle_folder()).uri


@pytest.fixture(scope="module")
def server(uri):
    with served(uri) as clients:
        yield clients


@pytest.fixture(scope="module")
def bundle(uri):
    return load_bundle(uri, "cpu")


def test_the_openai_client_gets_what_the_bundle_draws(server, bundle, uri):
    settings = {"seed": 7, "guidance": 2.0, "top_k": 5, "negative_prompt": "a blue square"}
    raw = server.openai.images.with_raw_response.generate(
        model="routes",
        prompt=PROMPT,
        n=3,
        size="24x16",
        response_format="b64_json",
        quality="auto",
        user="someone",
        extra_body=settings,
    )
    reply = raw.parse()
    drawn = bundle.generate(PROMPT, 3, **settings)
    assert np.array_equal(pixels(reply), np.stack(drawn))
    assert (raw.headers["X-Tessera-Model"], reply.model, reply.size) == (uri, uri, "24x16")
    origin = Origin(find_model(uri), bundle, GenerateRequest(n=3, **settings))
    assert base64.b64decode(reply.data[2].b64_json) == origin.png(drawn[2], PROMPT)
    assert json.loads(opened(reply.data[2].b64_json).info["tessera"])["model"] == uri


def test_without_a_seed_each_call_draws_other_images_and_says_how(server, bundle):
    first, second = (server.openai.images.generate(prompt=PROMPT, size="auto") for _ in range(2))
    assert first.data[0].seed != second.data[0].seed
    assert np.array_equal(pixels(first)[0], bundle.generate(PROMPT, seed=first.data[0].seed)[0])


def test_best_of_and_edges_are_extra_fields(server, bundle):
    expected = bundle.generate(PROMPT, 2, seed=1, best_of=4, edges=FILE)
    drawn = server.draw(PROMPT, 2, seed=1, best_of=4, edges=IN_BASE64)
    assert np.array_equal(drawn, np.stack(expected))


@pytest.mark.parametrize("format", ["jpeg", "webp"])
def test_other_formats_name_their_version_too(server, uri, format):
    reply = server.openai.images.generate(prompt=PROMPT, output_format=format)
    image = opened(reply.data[0].b64_json)
    assert (image.format.lower(), reply.output_format, image.size) == (format, format, SIZE)
    assert image.getexif()[ExifTags.Base.Model] == uri


def test_an_edit_draws_anew_where_the_mask_is_transparent(server, bundle):
    def edit(**files):
        return pixels(server.openai.images.edit(prompt=PROMPT, extra_body={"seed": 3}, **files))[0]

    mask = LEFT_HALF * np.uint8(255)
    expected = np.asarray(bundle.generate(PROMPT, seed=3, image=FILE, mask=mask)[0])
    assert np.array_equal(expected[:, 12:], bundle.reader.pixels(FILE)[:, 12:])
    assert np.array_equal(edit(image=io.BytesIO(FILE), mask=io.BytesIO(WITH_A_HOLE)), expected)
    assert np.array_equal(edit(image=[("a.png", FILE)], mask=("b.png", WITH_A_HOLE)), expected)
    own_mask = bundle.generate(PROMPT, seed=3, image=WITH_A_HOLE, mask=mask)[0]
    assert np.array_equal(edit(image=("a.png", WITH_A_HOLE)), own_mask)
    data_url = "data:image/png;base64," + base64.b64encode(WITH_A_HOLE).decode()
    assert np.array_equal(edit(images=[{"image_url": data_url}]), own_mask)


def test_a_served_png_can_be_drawn_again_from_the_file_alone(server, uri, tmp_path):
    client = server.openai.images
    table = {"dataframe_records": [{"input_image": IN_BASE64}], "params": {"task": "upscale"}}
    contents = [
        client.generate(prompt=PROMPT, n=2, extra_body={"temperature": 0.5}).data[1].b64_json,
        client.edit(prompt=PROMPT, image=("a.png", WITH_A_HOLE)).data[0].b64_json,
        server.post("/invocations", json=table).json()["predictions"][0]["image"],
    ]
    files = [tmp_path / f"{number}.png" for number in range(3)]
    for file, content in zip(files, contents, strict=True):
        file.write_bytes(base64.b64decode(content))
    again = tessera_json_here("repeat", uri, *files, "--out", tmp_path / "again")
    assert [row["max_difference"] for row in again["images"]] == [0, 0, 0]


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"n": 11}, "n", "less than or equal to 10"),
        ({"n": 0}, "n", "greater than or equal to 1"),
        ({"prompt": None}, "prompt", "Give a prompt"),
        ({"prompt": "a" * 100_001}, "prompt", "at most 100000"),
        ({"size": "1024x1024"}, None, "The nearest size that it can draw is 24 by 16"),
        ({"size": "large"}, "size", "such as 256x256"),
        ({"size": "0x0"}, None, "at least 1"),
        ({"size": "24x16", "width": 24}, "size", "either"),
        ({"response_format": "url"}, "response_format", "only be b64_json"),
        ({"background": "transparent"}, "background", "no transparency"),
        ({"quality": "hd"}, "quality", "steps or guidance"),
        ({"stream": True}, "stream", "not streamed"),
        ({"output_format": "gif"}, "output_format", "'png'"),
        ({"style": "vivid"}, "style", "Leave it out"),
        ({"guidence": 2}, "guidence", "Did you mean guidance?"),
        ({"batch_size": 10**6}, "batch_size", "no use"),
        ({"best_of": 10**4}, "best_of", "256"),
        ({"steps": 9}, None, "no use for steps"),
        ({"top_p": 7}, None, "between 0 and 1"),
        ({"image": IN_BASE64}, "image", "/v1/images/edits"),
        ({"edges": "anVuaw=="}, None, "not an image"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_mistake_gets_an_error_in_openais_shape(server, fields, param, message):
    with pytest.raises(openai.BadRequestError) as refused:
        server.openai.images.generate(prompt=PROMPT, extra_body=fields)
    assert (refused.value.param, refused.value.type) == (param, "invalid_request_error")
    assert message in refused.value.body["message"]
    assert server.health()["status"] == "ok"


def test_a_bad_edit_is_refused_and_no_path_or_url_is_read(server, tmp_path):
    path = tmp_path / "private.png"
    path.write_bytes(WITH_A_HOLE)
    huge = encode_png(Image.new("1", (9000, 9000)))
    for files, message in [
        ({"image": ("a", FILE), "mask": ("b", FILE)}, "must be fully transparent"),
        ({"image": ("a", FILE)}, "Give it a mask"),
        ({"image": [("a", FILE), ("b", FILE)]}, "one image"),
        ({"image": ("a", b"junk")}, "not an image"),
        ({"image": ("a", WITH_A_HOLE[:-200])}, "truncated"),
        ({"image": ("a", huge)}, "too large"),
        ({"extra_body": {"image": str(path)}}, "reads no path or URL"),
        ({"images": [{"image_url": path.as_uri()}]}, "reads no path or URL"),
        ({"images": [{"image_url": f"{server.url}/a.png"}]}, "reads no path or URL"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            server.openai.images.edit(prompt=PROMPT, **files)


def test_a_body_is_bounded_and_must_be_well_formed(server, monkeypatch):
    path = "/v1/images/generations"
    for body in (b"", b"[]", b"{", b"\xff", b"[" * 10**5, rb'{"prompt": "", "\ud800": 1}'):
        assert server.post(path, data=body).status_code == 400, body[:30]
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    assert server.post("/v1/images/edits", data=b"junk", headers=form).status_code == 400
    monkeypatch.setattr(routes, "MAX_BODY_BYTES", 2**20)
    for route in (path, "/v1/images/edits", "/invocations"):
        pieces = (b" " * 2**16 for _ in range(17))  # These have no Content-Length.
        assert server.post(route, data=pieces).status_code == 413


def test_the_model_is_listed_and_no_other_is_answered_for(server, uri):
    (listed,) = server.openai.models.list()
    assert (listed.id, listed.version, listed.sizes) == ("routes", uri, ["24x16"])
    assert server.openai.models.retrieve("routes") == listed
    assert server.openai.images.generate(prompt=PROMPT, model=uri).model == uri
    for name in ("gpt-image-2", "models:/routes/2"):
        with pytest.raises(openai.NotFoundError) as refused:
            server.openai.images.generate(prompt=PROMPT, model=name)
        assert refused.value.code == "model_not_found"
    assert "Not Found" in server.get("/v1/chat/completions").json()["error"]["message"]


def test_all_but_the_probes_need_the_password_and_those_tell_nothing_without_it(server, uri):
    with pytest.raises(openai.AuthenticationError) as refused:
        server.openai.with_options(api_key="wrong").images.generate(prompt=PROMPT)
    assert refused.value.code == "invalid_api_key"
    for path in ("/metrics", "/v1/models", "/invocations", "/v1/images/edits", "/version", "/x"):
        for method in ("GET", "POST"):
            reply = requests.request(method, server.url + path)
            assert (reply.status_code, "X-Tessera-Model" in reply.headers) == (401, False)
    for path in ("/health", "/ping", "/live"):
        reply = requests.get(server.url + path)
        assert (reply.status_code, list(reply.json())) == (200, ["status"])
        assert "X-Tessera-Model" not in reply.headers
    assert server.health()["model"] == uri
    assert_refuses_foreign_pages(f"{server.url}/v1/models", auth=server.login)


def test_metrics_count_requests_and_images_and_name_the_version(server, uri):
    def counts():
        route = "/v1/images/generations"
        return np.array(
            [
                server.metric("tessera_requests_total", route=route, status="200"),
                server.metric("tessera_request_seconds_count", route=route),
                server.metric("tessera_batch_images_sum"),
                server.metric("tessera_requests_total", route="other", status="404"),
            ]
        )

    before = counts()
    server.draw(PROMPT, 3)
    server.get("/made-up")
    assert list(counts() - before) == [1, 1, 3, 1]
    assert server.metric("tessera_model_info", model=uri) == 1
    assert "made-up" not in server.get("/metrics").text


def test_invocations_answer_as_mlflows_own_server_does(server, uri, tmp_path):
    from mlflow.pyfunc import load_model, scoring_server
    from starlette.testclient import TestClient

    stored = find_model(uri)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("_MLFLOW_IS_IN_SERVING_ENVIRONMENT", "")  # So that it is put back.
        model = load_model(str(save_model(stored.files, stored.sampling, tmp_path)))
        theirs = TestClient(scoring_server.init(model))

    def content(reply):
        if reply.status_code != 200:
            return reply.status_code, reply.status_code == 400 and reply.json()["message"]
        rows = reply.json()["predictions"]
        return [row | {"image": "image" in row and opened(row["image"]).tobytes()} for row in rows]

    rows = [{"prompt": PROMPT, "seed": 1}, {"prompt": "a cat", "seed": 2}]
    given = [{"prompt": PROMPT, "input_image": IN_BASE64}]
    bodies = [
        {"dataframe_records": rows, "params": {"count": 2, "guidance": 2}},
        {"dataframe_split": {"columns": ["prompt"], "data": [[PROMPT]]}},
        {"inputs": {"prompt": [PROMPT, "a cat"]}, "params": {"best_of": 2}},
        *({"dataframe_records": given, "params": {"task": t}} for t in ("caption", "upscale")),
        {"dataframe_records": [*given, {"prompt": PROMPT}], "params": {"task": "rank"}},
        {"dataframe_records": given},
    ]
    mistakes = [
        {"dataframe_records": rows, "params": {"guidence": 2}},
        {"dataframe_records": rows, "params": {"count": 10**6}},
        {"dataframe_records": rows, "params": {"width": 100}},
        {"dataframe_records": [{"prompt": PROMPT, "init_image": str(tmp_path / "a.png")}]},
        {"dataframe_records": [{"text": PROMPT}]},
    ]
    for body in bodies + mistakes:
        ours = server.post("/invocations", json=body)
        assert (ours.ok, ours.headers["X-Tessera-Model"]) == (body in bodies, uri), ours.text
        assert content(ours) == content(theirs.post("/invocations", json=body))
    for kind, status in {"text/csv": 200, "text/plain": 415}.items():
        table = "prompt,seed\na cat,3\n"
        ours = server.post("/invocations", data=table, headers={"Content-Type": kind})
        own = theirs.post("/invocations", content=table, headers={"Content-Type": kind})
        assert (ours.status_code, content(ours)) == (status, content(own))
    (row,) = server.post("/invocations", json=bodies[1]).json()["predictions"]
    assert json.loads(opened(row["image"]).info["tessera"])["model"] == uri
