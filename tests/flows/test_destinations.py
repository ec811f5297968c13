"""Every command that writes says what is wrong with its destination, before it does anything."""

import errno
import os
import tempfile
from tempfile import mkdtemp

import pytest
import typer

from flows.cli import app
from infra.storage.destinations import check_destination
from tests.support import tessera_here

# Neither the model nor the data exist, so a command that looked for them first would say that.
WRITING = {
    "batch": ["batch", "model", "prompts.txt", "{}"],
    "caption": ["caption", "model", "a.png", "--out", "{}"],
    "check": ["check", "data", "--sheet", "{}/sheet.png"],
    "demo": ["demo", "--out", "{}"],
    "embed": ["embed", "data", "{}"],
    "export": ["export", "data", "{}", "--format", "folder"],
    "generate": ["generate", "model", "a cat", "--out", "{}"],
    "latents": ["latents", "data", "{}"],
    "models compare": ["models", "compare", "a", "b", "--out", "{}"],
    "models export": ["models", "export", "model", "{}"],
    "rank": ["rank", "model", "a cat", "a.png", "--out", "{}"],
    "repeat": ["repeat", "model", "a.png", "--out", "{}"],
    "sweep": ["sweep", "smoke", "--vary", "seed=1,2", "--out", "{}"],
    "upscale": ["upscale", "model", "a.png", "--out", "{}"],
}
BY_SETTING = {
    "check's storage": ["check", "data", "--set", "storage={}"],
    "curate": ["curate", "data", "--set", "storage={}"],
    "storage": ["run", "smoke", "--set", "storage={}"],
    "artifacts": ["run", "smoke", "--set", "artifacts={}"],
}


def refusal(arguments, place):
    return tessera_here(*(each.format(place) for each in arguments), status=2).stderr


def test_the_table_has_every_command_with_a_destination():
    root = typer.main.get_command(app)
    commands = dict(root.commands)
    for group in ("models", "tpu"):
        commands |= {f"{group} {n}": each for n, each in root.commands[group].commands.items()}
    writing = {
        name
        for name, command in commands.items()
        if any(each.name.startswith(("out", "dest", "sheet")) for each in command.params)
    }
    assert writing == WRITING.keys()


@pytest.mark.parametrize("name", WRITING | BY_SETTING)
def test_a_destination_that_cannot_be_written_is_explained(name, tmp_path, monkeypatch):
    arguments = (WRITING | BY_SETTING)[name]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("unmounted")
    (disk := tmp_path / "disk").mkdir()
    assert f"the file {tmp_path}/file is in the way" in refusal(arguments, "file")
    assert f"the file {tmp_path}/file is in the way" in refusal(arguments, "file/a/b")
    assert "link that leads nowhere" in refusal(arguments, "link/a")
    assert "the name is too long" in refusal(arguments, "a" * 300)
    assert "nosuch://" in refusal(arguments, "nosuch://bucket/a")

    # The tests may run as root and cannot mount a disk, so the system's refusal is played.
    for number, words in {errno.EACCES: "no permission", errno.EROFS: "is read-only"}.items():

        def refuse(suffix, prefix, folder, number=number):
            if folder == disk:
                raise OSError(number, os.strerror(number))
            return mkdtemp(suffix, prefix, folder)

        with monkeypatch.context() as patch:
            patch.setattr(tempfile, "mkdtemp", refuse)
            assert f"{words} in {disk}" in refusal(arguments, "disk/a")
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["disk", "file", "link"]


def test_a_folder_is_no_place_for_a_file_and_a_good_place_is_left_as_it_was(tmp_path):
    assert "it is a folder" in refusal(["check", "data", "--sheet", "{}"], tmp_path)
    check_destination(tmp_path / "a" / "b")
    assert list(tmp_path.iterdir()) == []


def test_a_path_that_no_check_foresaw_is_named_too(tmp_path):
    (tmp_path / "file").touch()
    env = {"TESSERA_HOME": tmp_path / "file" / "home"}
    error = tessera_here("models", "promote", "models:/a/1", env=env, status=2).stderr
    assert f"Cannot use {tmp_path}/file/home: a file is in the way" in error
