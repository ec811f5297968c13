"""What goes on a run's page is small enough for Prefect Cloud, and never fails the run."""

import base64
import io
import uuid

import numpy as np
import pytest
from PIL import Image
from prefect import artifacts

from infra.images import encode_png
from tasks import reporting


@pytest.fixture
def sent(monkeypatch):
    """The requests that would create artifacts, in a flow run."""
    requests = []

    def create(artifact):
        requests.append(artifact)
        return type("Created", (), {"id": uuid.uuid4()})

    run_id = uuid.uuid4()
    monkeypatch.setattr(reporting, "flow_run_id", lambda: run_id)
    monkeypatch.setattr(artifacts.Artifact, "create", create)
    return requests


def shown(artifact):
    header, _, content = artifact.format().partition(",")
    return header, Image.open(io.BytesIO(base64.b64decode(content)))


def test_a_large_sheet_is_a_small_jpeg_with_the_place_of_the_whole(sent):
    noise = np.random.default_rng(0).integers(0, 256, (2000, 1000, 3), np.uint8)
    reporting.publish_image("large", encode_png(noise), "Samples", "gs://bucket/samples.png")
    reporting.publish_image("small", encode_png(noise[:64, :64]), "Samples")
    large, small = sent
    header, image = shown(large)
    assert header == "data:image/jpeg;base64" and len(large.format()) < 1.5 * 2**20
    assert image.height / image.width == pytest.approx(2, abs=0.01)
    assert large.description.endswith("`gs://bucket/samples.png`")
    assert np.array_equal(shown(small)[1], noise[:64, :64])


def test_a_long_report_is_cut_after_a_line(sent):
    line = "| `" + "\N{DOG}" * 90 + "` |"
    reporting.publish_markdown("report", "\n".join([line] * 50_000))
    *kept, _, last = sent[0].format().splitlines()
    assert set(kept) == {line} and "too long" in last
    assert len(sent[0].format().encode()) < 2**20


def test_what_cannot_be_published_is_warned_of_once(sent, monkeypatch, capsys):
    def refuse(_):
        raise RuntimeError("Client error '413 Request Entity Too Large'\nMore")

    monkeypatch.setattr(artifacts.Artifact, "create", refuse)
    reporting.publish_markdown("report", "Text")
    reporting.publish_image("samples", b"no image" * 10**5, "Samples")
    reporting.clear_artifacts()
    (said,) = capsys.readouterr().err.splitlines()
    assert "413 Request Entity Too Large" in said and "The run goes on" in said
