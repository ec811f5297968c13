"""The home is private, and has one password however many commands ask for it at once."""

import errno
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from infra import storage, tracking
from infra.errors import UserError
from infra.services import secret


@pytest.fixture
def home(tmp_path, monkeypatch):
    folder = tmp_path / "new" / "home"
    monkeypatch.setenv("TESSERA_HOME", str(folder))
    return folder


def mode(path):
    return path.stat().st_mode & 0o7777


@pytest.mark.parametrize(
    "use",
    [
        secret.password,
        tracking.lock,
        lambda: storage.write_bytes(f"{storage.root_or_default(None)}/file", b""),
    ],
)
def test_whatever_comes_first_makes_the_home_private(home, use):
    use()
    assert mode(home) == 0o700


def test_an_older_or_copied_home_is_tightened(home):
    home.mkdir(parents=True)
    (home / "password").write_text("mine\r\n")
    home.chmod(0o755)
    (home / "password").chmod(0o644)
    assert secret.password() == "mine"
    assert (mode(home), mode(home / "password")) == (0o700, 0o600)


def test_a_folder_for_everyone_is_left_open_and_keeps_no_password(home):
    home.mkdir(parents=True)
    home.chmod(0o1777)
    with pytest.raises(UserError, match="shared with other users"):
        secret.password()
    assert mode(home) == 0o1777
    assert not any(home.iterdir())


def test_those_who_ask_at_once_get_the_same_password(home, monkeypatch):
    together = threading.Barrier(8)
    link = os.link

    def link_together(*paths):
        together.wait()
        link(*paths)

    monkeypatch.setattr(os, "link", link_together)
    with ThreadPoolExecutor(8) as pool:
        (password,) = set(pool.map(lambda _: secret.password(), range(8)))
    assert len(password) >= 32
    assert [each.name for each in home.iterdir()] == ["password"]
    assert mode(home / "password") == 0o600


def test_a_disk_without_hard_links_gets_a_password_too(home, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", refuse)
    assert secret.password() == (home / "password").read_text().strip()


def test_the_variable_wins_and_is_not_stored(home, monkeypatch):
    monkeypatch.setenv("TESSERA_PASSWORD", "sesame")
    assert secret.credentials() == "tessera:sesame"
    assert not (home / "password").exists()


def test_nothing_empty_ever_means_no_password(home, monkeypatch):
    monkeypatch.setenv("TESSERA_PASSWORD", "")
    assert secret.password()
    (home / "password").write_text("\n")
    with pytest.raises(UserError, match="is empty"):
        secret.password()


_CALLED_FROM_PYTHON = """
import sys, requests
from prefect.settings import get_current_settings
from flows.execution.runs import flow

@flow("probe")
def probe():
    url = get_current_settings().api.url
    return url, requests.post(f"{url}/flow_runs/filter").status_code

first = probe()
assert first[1] == 401, first
assert probe.with_options(name="again")() == first
"""


@pytest.mark.slow
def test_a_flow_that_a_program_calls_gets_a_server_with_the_password(home):
    env = {name: value for name, value in os.environ.items() if "PREFECT_API" not in name}
    result = subprocess.run(
        [sys.executable, "-c", _CALLED_FROM_PYTHON], env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Starting Prefect") == 1
    assert "Traceback" not in result.stderr
    assert mode(home) == 0o700
