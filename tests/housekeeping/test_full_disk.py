"""`tessera gc` is what a user turns to when a disk is full, so it must need no room itself."""

import errno
import json
import os
import shutil
import subprocess
import time

import pytest

from infra import storage
from infra.storage import leases
from tasks.maintenance.garbage import collect
from tests.housekeeping.support import read_whole
from tests.support import TESSERA, environment, tessera_json

ABANDONED = f"vae/{'a' * 24}"
_PRIVATE_MOUNTS = ["unshare", "--map-root-user", "--mount"]
# The home is copied to a small disk, which is also the only place for temporary files.
_ON_A_FULL_DISK = """
mount -t tmpfs -o size=32m,nr_inodes=3000 tmpfs "$DISK"
mv "$TESSERA_HOME" "$AFTERWARDS"
cp -a "$AFTERWARDS" "$DISK/home"
rm -r "$AFTERWARDS"
if [ "$MOVED" ]; then TESSERA_HOME=$DISK/home; else ln -s "$DISK/home" "$TESSERA_HOME"; fi
cd "$DISK"
cat /dev/zero > filler 2> /dev/null || true
if [ "$FILES" ]; then seq 3000 | xargs touch 2> /dev/null || true; fi
if (echo x > probe) 2> /dev/null; then exit 99; fi
HOME=$DISK TMPDIR=$DISK "$@"
cp -a "$DISK/home" "$AFTERWARDS"
"""


def can_mount(folder):
    command = [*_PRIVATE_MOUNTS, "mount", "-t", "tmpfs", "tmpfs", folder]
    return shutil.which("unshare") and not subprocess.run(command, capture_output=True).returncode


def collect_on_a_full_disk(home, scratch, **variables):
    """The disk is a real one where a user may mount one. Elsewhere every write is made to fail."""
    command = [TESSERA, "gc", "--remove", "--keep-days", "0", "--json"]
    disk = scratch / "disk"
    disk.mkdir()
    afterwards = scratch / "afterwards"
    if can_mount(disk):
        command = [*_PRIVATE_MOUNTS, "sh", "-ec", _ON_A_FULL_DISK, "sh", *command]
        variables |= {"DISK": disk, "AFTERWARDS": afterwards}
    else:
        variables["TESSERA_TEST_FAULT"] = "ENOSPC ."
    env = environment({"TESSERA_HOME": home, "PREFECT_API_URL": "", **variables})
    del env["PREFECT_HOME"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    if afterwards.exists():
        home.unlink(missing_ok=True)
        afterwards.rename(home)
    return json.loads(result.stdout)


def abandon(root, path=ABANDONED):
    (root / path).mkdir(parents=True)
    (root / path / "half").write_bytes(bytes(50_000))


@pytest.mark.slow
@pytest.mark.parametrize(
    "variables",
    [{}, {"FILES": 1, "MOVED": 1}],
    ids=["no bytes left", "no files left either, in a home that has just been moved"],
)
def test_it_frees_what_it_would_with_room_to_spare(workspace, tmp_path, variables):
    workspace.run("seed=7", until="train_dalle")
    abandon(workspace.root)
    expected = collect(str(workspace.root), 0, False)
    assert {"dalle", "vae", "jobs"} <= {path.partition("/")[0] for path in expected["garbage"]}
    (workspace.home / "mlflow.lock").unlink(missing_ok=True)

    result = collect_on_a_full_disk(workspace.home, tmp_path, **variables)
    for name in ("garbage", "bytes", "bytes_kept"):
        assert result[name] == expected[name]
    assert not any((workspace.root / path).exists() for path in result["garbage"])
    assert not any((workspace.root / "leases").iterdir())
    for version in (1, 2, 3):
        assert read_whole(workspace.output("train_dalle", version))
    assert tessera_json("verify")["intact"]


@pytest.mark.slow
def test_the_disk_may_have_filled_before_there_was_a_registry(tmp_path):
    abandon(tmp_path / "home" / "storage")
    result = collect_on_a_full_disk(tmp_path / "home", tmp_path, FILES=1)
    assert result["garbage"] == {ABANDONED: 50_000}
    assert not (tmp_path / "home" / "storage" / ABANDONED).exists()


@pytest.fixture
def never_any_room(monkeypatch):
    """As when another program takes all that is freed. It gives the real way to write."""
    write = storage.write_json

    def refuse(url, _):
        with storage.attempting("write", url):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), url)

    monkeypatch.setattr(storage, "write_json", refuse)
    return write


def test_all_is_removed_though_there_is_never_room_for_a_lease(tmp_path, never_any_room):
    paths = [f"vae/{letter * 24}" for letter in "abc"]
    for path in paths:
        abandon(tmp_path, path)
    result = collect(str(tmp_path), 0, True)
    assert result["garbage"] == dict.fromkeys(paths, 50_000)
    assert result["bytes_kept"] == 0
    assert not any((tmp_path / "vae").iterdir())


def test_without_a_lease_it_stops_once_a_run_begins(tmp_path, never_any_room, monkeypatch):
    for letter in "abc":
        abandon(tmp_path, f"vae/{letter * 24}")
    remove = storage.remove

    def remove_and_let_a_run_begin(url):
        remove(url)
        lease = {"role": "run", "name": "birds", "started": time.time(), "renewed": time.time()}
        never_any_room(str(tmp_path / "leases" / "birds.json"), lease)

    monkeypatch.setattr(storage, "remove", remove_and_let_a_run_begin)
    result = collect(str(tmp_path), 0, True)
    assert result["garbage"] == {ABANDONED: 50_000}
    assert len(list((tmp_path / "vae").iterdir())) == 2
    assert [each.name for each in leases.live(str(tmp_path), "run")] == ["birds"]
