"""The reports leave out nothing without saying so, and do not contradict themselves."""

import re
from pathlib import Path

import pytest

from benchmarks.planted import blank
from tasks.stages.curate import report
from tests.curation.support import curate, save, scene, scenes
from tests.flows.support import chromium
from tests.support import tessera_here, tessera_json_here


@pytest.fixture
def source(tmp_path):
    """It has 31 small copies, an identical one, 50 images to drop by path, and two blanks."""
    images = scenes(31) | {f"copies/{n}.jpg": scene(n, (60, 50)) for n in range(31)}
    images |= {f"junk/{n}.png": scene(100 + n) for n in range(50)}
    images |= {"copies/same.png": scene(0), "snow.png": blank(2), "void.png": blank(3)}
    return save(tmp_path / "data", images)


@pytest.mark.parametrize("max_cards", [report._MAX_CARDS, 10])
def test_every_dropped_image_is_reachable_and_a_rescued_one_is_shown(
    source, tmp_path, monkeypatch, max_cards
):
    monkeypatch.setattr(report, "_MAX_CARDS", max_cards)
    settings = {"blank": True, "near_duplicates": True, "drop_paths": ("junk/*",)}
    found = curate(source, tmp_path, keep=("snow.png",), **settings)
    assert len(found.reasons) == 83
    with chromium() as page:
        page.goto(Path(found.files["report.html"].url).as_uri())
        page.get_by_role("link", name="On the keep list").click()
        rescued = page.locator("#pinned + p + .cards figure")
        assert re.fullmatch(r"Kept by curate.keep\s.*\ssnow.png .*", rescued.inner_text(), re.S)

        folded = page.locator("summary").all_inner_texts()
        if max_cards > 50:
            assert folded == [
                "24 groups are shown. Show 7 more",
                "36 of 50 are shown. Show 14 more",
            ]
        else:
            assert folded == ["List the other 21 by path", "List the other 40 by path"]
        for summary in page.locator("summary").all():
            summary.click()
        paths = page.locator(".dropped .path:visible").all_inner_texts()
        for lines in page.locator("pre:visible").all_inner_texts():
            paths += [line.split("\t")[0] for line in lines.splitlines()]
        assert set(paths) == found.reasons.keys()


def test_check_has_one_count_of_copies_and_says_what_it_does_not_list(source):
    printed = tessera_here("check", source).stdout.splitlines()
    counts = [line for line in printed if re.search(r"(?i)copies of|duplicates|identical", line)]
    found = tessera_json_here("check", source)
    num_copies = sum(len(group) - 1 for group in found["duplicate_groups"])
    (count,) = counts
    assert num_copies >= 32 and f"at least {num_copies}," in count
    assert not any("copies" in note for note in found["notes"])
    num_listed = sum(line.startswith("Copies: ") for line in printed)
    assert f"not shown: {len(found['duplicate_groups']) - num_listed}." in "".join(printed)
