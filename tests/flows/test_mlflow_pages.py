"""A person moves the champion's alias with the controls of MLflow's own pages."""

import re

from playwright.sync_api import expect

from tests.flows.support import chromium
from tests.flows.up import aliases, follow, register
from tests.support import tessera_json_here


def test_cards_and_rollback_follow_the_alias_when_it_is_moved_on_a_page(up, monkeypatch, tmp_path):
    for name, value in up.env.items():
        monkeypatch.setenv(name, value)
    for is_promoted in (True, False):
        register("moved", tmp_path, is_promoted)
    with chromium() as page:
        follow(page, up.links[1])
        page.goto(f"{up.mlflow}/#/models/moved/versions/2")
        expect(page.get_by_text("Held back.", exact=True)).to_be_visible()
        page.get_by_role("button", name="Edit aliases").click()
        dialog = page.get_by_role("dialog")
        dialog.get_by_role("combobox").fill("champion")
        page.get_by_test_id("model-alias-option").filter(has_text="champion").click()
        dialog.get_by_text(re.compile("Add/Edit alias")).click()  # This closes the list.
        dialog.get_by_role("button", name="Save aliases").click()
        expect(page.get_by_text("Promoted.", exact=True)).to_be_visible()
        expect(page.get_by_text("in place of models:/moved/1").first).to_be_visible()
        page.goto(f"{up.mlflow}/#/models/moved/versions/1")
        page.reload()
        expect(page.get_by_text("Replaced.", exact=True)).to_be_visible()
    assert aliases(up, "moved") == {"champion": 2}
    assert tessera_json_here("models", "rollback", "moved") == {"champion": "models:/moved/1"}
