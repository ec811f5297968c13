"""Images and named datasets that come over HTTP."""

import contextlib
import gzip
import hashlib
import struct

import numpy as np
import pytest

from infra.errors import UserError
from tasks.data.sources.layouts import named
from tasks.precompute.config import JobConfig
from tasks.precompute.inputs import open_inputs
from tests.data.formats.support import tar_bytes
from tests.data.support import EXPECTED, ROWS, WRITERS, images, jsonl, read, write
from tests.data.test_sharding import contents, shard


@pytest.fixture
def urls(web, tmp_path):
    write(web.folder, images())
    rows = [{"url": f"{web.url}/{row['image_path']}", "caption": row["caption"]} for row in ROWS]
    return write(tmp_path / "data", {"urls.jsonl": jsonl(rows)})


def test_passing_errors_are_retried(web, urls):
    web.faults |= {"/img/0.png": [503, 429], "/img/1.png": ["drop"], "/img/2.png": ["cut"]}
    found = read(urls)
    assert (found.samples, found.rejects) == (EXPECTED, [])


def test_an_image_that_is_gone_is_a_reject_and_is_asked_for_once(web, urls):
    (web.folder / "img/3.png").unlink()
    assert read(urls).rejects == [("urls.jsonl:4", "missing")]
    assert web.requests["/img/3.png"] == 1


def test_a_server_that_keeps_failing_stops_the_reading_unless_told_otherwise(web, urls):
    web.faults["/img/0.png"] = [503] * 99
    with pytest.raises(UserError, match=r"0\.png could not be fetched"):
        read(urls)
    assert read(urls, skip_unreachable=True).rejects == [("urls.jsonl:1", "unreachable")]


def test_precomputing_names_its_own_flag_for_a_server_that_keeps_failing(web, urls, tmp_path):
    web.faults["/img/0.png"] = [503] * 99
    with (
        pytest.raises(UserError, match="without such files, pass --skip-unreachable"),
        open_inputs(str(urls), str(tmp_path / "out"), JobConfig()) as inputs,
    ):
        list(inputs.pairs())


@pytest.mark.parametrize("fault", [[401], [403], [503] * 4])
@pytest.mark.parametrize("max_reject_rate", [0.5, 0])
def test_a_failure_that_may_pass_is_tried_on_every_run(web, urls, tmp_path, fault, max_reject_rate):
    def run():
        settings = {"skip_unreachable": True, "max_reject_rate": max_reject_rate}
        with contextlib.suppress(UserError):
            return len(contents(shard(urls, tmp_path / "storage", **settings)[0]))

    web.faults["/img/0.png"] = fault * 3
    assert [run() for _ in range(5)] == [5 if max_reject_rate else None] * 3 + [6, 6]
    assert (web.requests["/img/0.png"], web.requests["/img/1.png"]) == (3 * len(fault) + 1, 1)


def test_a_login_page_is_tried_again_and_an_image_that_is_gone_is_not(web, urls, tmp_path):
    write(web.folder, {"img/0.png": "<html>Sign in</html>"})
    (web.folder / "img/1.png").unlink()
    assert len(contents(shard(urls, tmp_path / "storage", max_reject_rate=0.5)[0])) == 4
    write(web.folder, images())
    assert len(contents(shard(urls, tmp_path / "storage", max_reject_rate=0.5)[0])) == 5
    assert web.requests["/img/1.png"] == 1


@pytest.mark.parametrize(
    ("format", "path"), [("jsonl", "captions.jsonl"), ("webdataset", "{00000..00002}.tar")]
)
def test_a_whole_source_on_the_web(web, format, path):
    WRITERS[format](web.folder)
    assert read(f"{web.url}/{path}").samples == EXPECTED


@pytest.fixture
def mirror(web, tmp_path, monkeypatch):
    """Two images of each dataset, in its makers' layout, with their checksums in place."""
    monkeypatch.setenv("TESSERA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TESSERA_DATASETS_URL", web.url)
    planes = b"".join(bytes([value]) * 1024 for value in (10, 20, 30))
    batch = b"\3" + planes + b"\11" + bytes(3072)
    contents = {
        "cifar": tar_bytes([("cifar-10-batches-bin/test_batch.bin", batch)], "w:gz"),
        "t10k-images": struct.pack(">4I", 2051, 2, 28, 28) + b"\7" * 784 + b"\10" * 784,
        "t10k-labels": struct.pack(">2I", 2049, 2) + b"\10\1",
    }
    for key, data in contents.items():
        url = named.DOWNLOADS[key].url
        write(web.folder, {url.rpartition("/")[2]: data if key == "cifar" else gzip.compress(data)})
        monkeypatch.setitem(
            named.DOWNLOADS, key, named.Download(url, hashlib.sha256(data).hexdigest())
        )
    return web


def test_named_datasets_are_downloaded_once(mirror):
    for _ in range(2):
        cifar, fashion = (
            read(f"{name}:test", image_size=32) for name in ("cifar10", "fashion-mnist")
        )
    assert cifar.samples[bytes([10, 20, 30]) * 1024] == ["a photo of a cat"]
    bag = np.pad(np.full((28, 28, 3), 7, np.uint8), [(2, 2), (2, 2), (0, 0)])
    assert fashion.samples[bag.tobytes()] == ["a photo of a bag"]
    assert list(mirror.requests.values()) == [1, 1, 1]


def test_a_download_that_fails_its_checksum_is_not_kept(mirror, tmp_path):
    write(mirror.folder, {"cifar-10-binary.tar.gz": b"something else"})
    with pytest.raises(UserError, match="does not match its checksum"):
        read("cifar10:test")
    assert not list((tmp_path / "home").rglob("*.gz"))
