"""Keys that hold an ignored setting are looked for only in storage that can have them."""

from unittest import mock

from infra.storage.manifest import Manifest, stage_key
from models.generators import family_named
from tasks.artifacts.keys import keyed
from tasks.artifacts.kinds import output_uri
from tasks.artifacts.migrations.ignored_settings import key_under

SETTINGS = {"model": keyed(family_named("flow").config_class())}


def commit(root, key, settings):
    Manifest(output_uri(root, "dalle", key), "dalle", key, settings=settings).commit()


def test_storage_that_began_in_the_present_format_reads_no_manifest(tmp_path, monkeypatch):
    root = str(tmp_path)
    commit(root, key_under(root, "dalle", 1, {"tokens": "first"}, SETTINGS), SETTINGS)
    monkeypatch.setattr(Manifest, "find", mock.Mock(side_effect=AssertionError))
    inputs = {"tokens": "second"}
    assert key_under(root, "dalle", 1, inputs, SETTINGS) == stage_key("dalle", 1, inputs, SETTINGS)


def test_older_storage_is_still_searched_after_it_has_gained_new_work(tmp_path):
    root = str(tmp_path)
    inputs = {"tokens": "first"}
    ignored = {"model": SETTINGS["model"] | {"z_loss": 0.5}}
    old_key = stage_key("dalle", 1, inputs, ignored)
    commit(root, old_key, ignored)
    commit(root, key_under(root, "dalle", 1, {"tokens": "second"}, SETTINGS), SETTINGS)
    assert key_under(root, "dalle", 1, inputs, SETTINGS) == old_key
