import collections
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from infra import storage
from infra.storage import cache
from infra.storage.manifest import store


@pytest.fixture
def downloads(monkeypatch, tmp_path):
    """How often each URL is downloaded into an empty cache. A download takes a moment."""
    monkeypatch.setenv("TESSERA_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "_GRACE_SECONDS", -1)
    counts = collections.Counter()
    download = storage.download

    def slowly(url, path):
        counts[url] += 1
        time.sleep(0.02)  # File times are coarse, too.
        download(url, path)

    monkeypatch.setattr(storage, "download", slowly)
    return counts


@pytest.fixture
def files():
    return [store("memory://cached", "x", bytes([n]) * 10) for n in range(4)]


def test_the_least_recently_used_is_dropped(monkeypatch, downloads, files):
    monkeypatch.setenv("TESSERA_CACHE_GB", str(25 / 2**30))
    paths = []
    for file in (files[0], files[1], files[0], files[2]):
        paths.append(cache.local_path(file))
        time.sleep(0.02)
    assert [path.exists() for path in paths] == [True, False, True, True]


def test_by_default_it_takes_half_of_the_disk_that_it_could_have(monkeypatch, downloads, files):
    def usage(folder):
        return SimpleNamespace(free=65 - sum(each.stat().st_size for each in folder.iterdir()))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    paths = [cache.local_path(file) for file in files]
    assert [path.exists() for path in paths] == [False, True, True, True]


def test_readers_and_the_prefetcher_download_each_file_once(downloads, files):
    cache.prefetch(files)
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(cache.local_path, files * 4))
    assert [path.read_bytes()[0] for path in paths] == [0, 1, 2, 3] * 4
    assert downloads == {file.url: 1 for file in files}


def test_no_more_is_prefetched_than_the_cache_holds(monkeypatch, downloads, files):
    monkeypatch.setenv("TESSERA_CACHE_GB", str(25 / 2**30))
    queued = []
    monkeypatch.setattr(cache, "_prefetch_queue", lambda: SimpleNamespace(put=queued.append))
    cache.prefetch(files)
    assert queued == files[:2]


def test_a_copy_that_was_damaged_in_the_cache_is_downloaded_again(downloads, files):
    cache.local_path(files[0]).write_bytes(b"?" * 10)
    assert cache.local_path(files[0], verify=True).read_bytes() == bytes(10)
