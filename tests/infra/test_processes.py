"""Worker processes on this machine, and the server that forks jobs."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from infra.errors import InterruptedRunError, UserError
from infra.runtime import forking, mapping, processes
from infra.runtime.mapping import map_once_it_pays, map_shards
from infra.storage.manifest import DamagedError


def test_results_keep_their_order_and_survive_a_dead_worker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "infra.py").write_text("raise SystemExit('the wrong infra')")

    def work(number):
        if number == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return number * number, os.getpid()

    squares, workers = zip(*map_shards(lambda: work, range(9)), strict=True)
    assert squares == tuple(n * n for n in range(9))
    assert (tmp_path / "died").exists() and not any(map(psutil.pid_exists, workers))


def test_an_error_arrives_as_itself():
    def make_worker():
        raise UserError("no such model")

    with pytest.raises(UserError, match=r"^no such model$"):
        list(map_shards(make_worker, [0]))


def test_a_damaged_file_is_still_known_by_its_url():
    def work(url):
        raise DamagedError(url, "is missing")

    with pytest.raises(DamagedError) as raised:
        list(map_shards(lambda: work, ["/a file"]))
    assert raised.value.url == "/a file"


def test_work_that_always_kills_its_worker_is_named():
    def work(_):
        print("The last words.", flush=True)
        os._exit(1)

    with pytest.raises(InterruptedRunError, match=r"died 4 times.*The last words"):
        list(map_shards(lambda: work, [0]))


def test_closing_the_results_ends_busy_workers():
    results = map_shards(lambda: lambda seconds: time.sleep(seconds) or os.getpid(), [0, 600, 600])
    worker = next(results)
    results.close()
    assert not psutil.pid_exists(worker)


def test_each_worker_gets_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setattr(mapping, "num_local_gpus", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    found = map_shards(lambda: os.getenv, ["CUDA_VISIBLE_DEVICES"] * 4, use_gpu=True)
    assert set(found) == {"3", "5"}


def test_work_is_spread_only_once_it_has_proved_long(monkeypatch):
    def places():
        return [e == os.getpid() for e in map_once_it_pays(lambda: lambda _: os.getpid(), range(3))]

    assert places() == [True, True, True]
    monkeypatch.setattr(mapping, "_SECONDS_WORTH_PROCESSES", -1)
    assert places() == [True, False, False]


_JOB = """
import os, pathlib, signal, sys, time
import slow
slow.jobs.append(path := pathlib.Path(sys.argv[1]))
signal.signal(signal.SIGTERM, lambda *_: (path.write_text("saved"), sys.exit(0)))
path.write_text(f"{slow.pid != os.getpid()} {len(slow.jobs)}")
time.sleep(600 * (path.name == "long"))
sys.exit(3)
"""


@pytest.mark.skipif(not forking.IS_SAFE, reason="Jobs are forked only on Linux.")
def test_forks_share_imports_and_nothing_else_and_get_to_save(tmp_path):
    (tmp_path / "slow.py").write_text("import os; pid, jobs = os.getpid(), []")
    (tmp_path / "job.py").write_text(_JOB)
    env = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    with forking.fork_server("job", ["slow"], 60, env) as server:
        for name in ("first", "second"):
            server.start(str(tmp_path / name))
            assert (server.status(60), (tmp_path / name).read_text()) == (3, "True 1")
        server.start(str(long := tmp_path / "long"))
        while not (long.exists() and long.read_text()):
            assert server.status(0.01) is None
    assert long.read_text() == "saved"


@pytest.mark.parametrize("loaded", ["triton", "another"])
def test_objects_are_left_uncollected_at_exit_unless_triton_would_report_them(loaded):
    script = (
        "import gc, sys; from infra.runtime.memory import collect_garbage_seldom;"
        "gc.freeze = lambda: print('frozen');"
        f"sys.modules['{loaded}'] = sys; collect_garbage_seldom()"
    )
    said = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert ("frozen" in said) == (loaded != "triton")


def test_a_child_says_nothing_if_its_parents_death_first_shows_on_its_connection(tmp_path):
    (tmp_path / "listener.py").write_text(
        "from infra.runtime.processes import connection_to_parent\n"
        "try: connection_to_parent().recv()\n"
        "finally: print('cut off', flush=True)"
    )
    ours, theirs = multiprocessing.Pipe()
    number = theirs.fileno()
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "pass_fds": [number]}
    env = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"}
    with (
        theirs,
        processes.child("listener", str(number), grace_seconds=0, env=env, **options) as run,
    ):
        ours.close()
        assert run.stdout.readline() == b"cut off\n"
        time.sleep(0.2)  # Long enough to print a traceback.
        run.stdin.close()
        assert (run.stderr.read(), run.wait()) == (b"", -signal.SIGKILL)
