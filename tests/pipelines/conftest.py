"""A small pipeline of each family, with the real classes and random weights."""

import functools

import pytest

from benchmarks.published.pipelines import FAMILIES, random_pipeline

LICENCE = "---\nlicense: apache-2.0\n---\n# A pipeline\n"


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        # The denoiser lies in several files, as the real ones do.
        random_pipeline(family).save_pretrained(folder, max_shard_size="400KB")
        (folder / "README.md").write_text(LICENCE)
        return folder

    return save


@pytest.fixture(scope="session", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def folder(folder_of, family):
    return folder_of(family)
