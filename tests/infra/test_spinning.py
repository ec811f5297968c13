"""Sharing the cores: when OpenMP stops spinning, that results stay, and a container's quota."""

import contextlib
import time
from pathlib import Path

import pytest
import torch

from infra.devices import compute
from infra.runtime import spinning


def test_spinning_outlasts_a_brief_task_and_starts_again_only_after_a_quiet_second():
    shares = [0.6, 0.2, 0.6, 0.4, 0.0, 0.0, 0.2, 0.04, 0.1, 0.06, 0.12, 0.2, 0.4, 0.4]
    looks = []
    changes = []

    @contextlib.contextmanager
    def asleep():
        changes.append(len(looks))
        yield
        changes.append(len(looks))

    spinning.follow((looks.append(each) or each for each in shares), asleep)
    assert changes == [4, 11, 14, 14]


def threads():
    return {each.name for each in Path("/proc/self/task").iterdir()}


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("It never happened.")


def test_the_spare_team_outnumbers_the_cores_changes_no_bit_and_ends():
    values = torch.randn(512, 512)

    def work():
        return (values @ values).sum(), values.exp().mean()

    usual = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        plain = work()
        before = threads()
        with spinning._spare_team():
            wait_until(lambda: len(threads() - before) > compute.num_local_cores())
            team = threads() - before
            assert torch.get_num_threads() == 2
            assert work() == plain
        wait_until(lambda: len(team - threads()) > compute.num_local_cores())
    finally:
        torch.set_num_threads(usual)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "1600000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
    ],
)
def test_a_containers_quota_limits_the_cores(monkeypatch, tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(compute, "_CGROUP", tmp_path)
    monkeypatch.setattr(compute.os, "sched_getaffinity", lambda _: range(8))
    assert compute.num_local_cores() == cores
