"""The engine that makes the missing parts of a piece of work."""

import pytest

from infra.runtime.mapping import map_here
from tasks.artifacts.parts import OutputFolder, commit_part, complete_parts


def test_only_missing_parts_are_made_and_results_keep_their_order():
    told = []
    completed = complete_parts(
        range(5),
        lambda: lambda number: f"made {number}",
        spread=map_here,
        find=lambda number: f"found {number}" if number % 2 else None,
        on_result=told.append,
    )
    assert completed.results == ["made 0", "found 1", "made 2", "found 3", "made 4"]
    assert completed.num_made == 3
    assert sorted(told) == sorted(completed.results)


def test_no_worker_starts_if_every_part_is_stored():
    completed = complete_parts(range(3), pytest.fail, spread=map_here, find=lambda number: number)
    assert (completed.results, completed.num_made) == ([0, 1, 2], 0)


def test_workers_are_ended_when_a_result_is_refused():
    ended = []

    def spread(make_worker, parts):
        try:
            yield from map(make_worker(), parts)
        finally:
            ended.append(True)

    # The traceback is held, so that garbage collection cannot be what ends them.
    with pytest.raises(ZeroDivisionError) as _held:
        complete_parts(range(3), lambda: abs, spread=spread, on_result=lambda number: 1 / number)
    assert ended


def test_a_part_counts_once_its_manifest_is_whole(tmp_path):
    folder = OutputFolder(str(tmp_path), "codes")
    whole, damaged, other = (
        commit_part(folder.describe(digit * 24, {}, prefix), {"part.bin": b"content"})
        for digit, prefix in [("1", "aa"), ("2", "aa"), ("3", "bb")]
    )
    (tmp_path / "codes" / damaged.key / "manifest.json").write_text("{")
    assert folder.begun(["aa"]) == [whole.uri, damaged.uri]
    assert folder.finished(["aa"]) == [whole]
    assert folder.finished() == [whole, other]
