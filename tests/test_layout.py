"""A folder's listing tells its story, and no two files need each other."""

from collections import Counter

import grimp
import pytest

MAX_MODULES = 13


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("flows", "tasks", "models", "infra", cache_dir=None)


def test_no_folder_has_more_than_about_a_dozen_modules(graph):
    files = [each for each in graph.modules if not graph.find_children(each)]
    counts = Counter(each.rpartition(".")[0] for each in files)
    assert {folder: count for folder, count in counts.items() if count > MAX_MODULES} == {}


def test_no_two_files_import_each_other(graph):
    imports = {
        (module, imported)
        for module in graph.modules
        for imported in graph.find_modules_directly_imported_by(module)
    }
    assert sorted(pair for pair in imports if pair[::-1] in imports) == []
