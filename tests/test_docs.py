"""The manual's links, commands and settings exist, and its generated pages are current."""

import re
from pathlib import Path

import pytest

from flows.config import load_config
from flows.reference import generated_pages
from flows.reference.commands import commands

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
INDEX = DOCS / "README.md"
MANUAL = sorted(DOCS.rglob("*.md"))
PAGES = [*(ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")), *MANUAL]
PACKAGES = ("flows", "tasks", "models", "infra", "benchmarks")
BLOCK = r"(?ms)^```(\w*)\n(.*?)^```"
NOT_KEYS = (".json", ".com")
"""The endings of files and hosts whose names begin like a setting's."""

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(BLOCK, "", page.read_text())


def blocks(page, language):
    return [text for own, text in re.findall(BLOCK, page.read_text()) if own == language]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def links(page):
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def leads_somewhere(target, anchor):
    return target.exists() and (not anchor or anchor in anchors(target))


def typed_text(page):
    """Each span of code in the prose, and each line of the shell's blocks."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return lines + [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


@every_page
def test_links_lead_somewhere(page):
    assert [link for link in links(page) if not leads_somewhere(*link)] == []


def test_the_pages_that_the_source_names_exist():
    files = [ROOT / "Makefile"]
    for package in PACKAGES:
        files += [each for each in (ROOT / package).rglob("*") if each.suffix in (".py", ".yaml")]
    pattern = r"(?<![\w/])(docs/[\w/-]+\.md)#?([\w-]*)"
    named = [(file, *each) for file in files for each in re.findall(pattern, file.read_text())]
    assert named
    assert [each for each in named if not leads_somewhere(ROOT / each[1], each[2])] == []


def test_the_index_lists_every_page_and_every_image_is_shown():
    assert set(MANUAL) - {target for target, _ in links(INDEX)} == {INDEX}
    assert set(DOCS.rglob("*.png")) <= {target for page in PAGES for target, _ in links(page)}


def test_the_generated_pages_are_current():
    for page, text in generated_pages(DOCS).items():
        assert page.read_text() == text, "Run `make docs`."


@pytest.fixture(scope="module")
def options_of():
    return {
        name: {"--help", *(flag for each in command.params for flag in each.opts)}
        for name, command in commands().items()
    }


@every_page
def test_the_commands_and_their_options_exist(page, options_of):
    for text in typed_text(page):
        if not (typed := re.match(r"(?:\w+=\S+ )*tessera ([a-z][^#]*)", text)):
            continue
        name = next((each for each in options_of if f"{typed[1]} ".startswith(f"{each} ")), None)
        assert name, text
        assert set(re.findall(r"(?<= )--?[a-z][\w-]*", typed[1])) <= options_of[name], text


@every_page
def test_the_settings_exist(page):
    keys = re.findall(r"(?m)^(?:\||#+) `([\w.]+)`", (DOCS / "reference/settings.md").read_text())
    keys += [key.replace("vae.", "dalle.") for key in keys if key.startswith("vae.train.")]
    groups = "|".join({key.partition(".")[0] for key in keys if "." in key})
    named = re.findall(rf"(?<![\w./-])(?:{groups})(?:\.\w+)+", "\n".join(typed_text(page)))
    assert [name for name in named if name not in keys and not name.endswith(NOT_KEYS)] == []


def test_the_readme_gives_a_test_command_that_ci_runs():
    assert re.search(r"(?m)^make test\s", (ROOT / "README.md").read_text())
    assert "make test" in (ROOT / ".ci" / "run").read_text().splitlines()


def test_the_config_files_load(tmp_path):
    configs = [text for page in MANUAL for text in blocks(page, "yaml")]
    assert configs
    for text in configs:
        (tmp_path / "config.yaml").write_text(text)
        assert load_config(str(tmp_path / "config.yaml")).data.source
