"""The playground, in a real browser. Each control is used, and checked against the bundle."""

import base64
import io
import re
import shlex

import numpy as np
import pytest
import requests
from PIL import Image
from playwright.sync_api import expect

from infra.services import secret
from tasks import load_bundle
from tasks.inference.gallery import origin_of
from tests.flows.support import BRIEF, assert_refuses_foreign_pages, chromium, serving
from tests.frames import write_frames
from tests.in_process import InProcess
from tests.support import TESSERA, tessera_json_here

pytestmark = pytest.mark.slow

PLAIN, MODEL, FLOW = "models:/pair/1", "models:/pair/2", "models:/pair-flow/1"
BUCKETS = "models:/pair-buckets/1"
PROMPT = "a red circle"


@pytest.fixture(scope="module")
def browser(pair, images, tmp_path_factory):
    changes = [*BRIEF, "sampling.steps=2", "data.image_width=48"]
    changes += ["dalle.tasks.edges_to_image=1", "evaluate.task_samples=2"]
    with pytest.MonkeyPatch.context() as patch:
        run = InProcess(patch).run
        run("flow", images, "pair-flow", changes)
        frames = write_frames(tmp_path_factory.mktemp("frames"))
        run("flow", frames, "pair-buckets", [*BRIEF, "sampling.steps=2", "data.fit=bucket"])
    command = [TESSERA, "playground", MODEL, FLOW, BUCKETS]
    folder = tmp_path_factory.mktemp("playground")
    with chromium() as page, serving(command, "/", folder / "log", cwd=folder) as url:
        page.goto(re.search(r"http://\S+", (folder / "log").read_text())[0])
        assert page.url == f"{url}/"
        assert secret.password() not in (folder / "log").read_text()
        yield page, url


@pytest.fixture
def page(browser):
    """It may ask for nothing but the playground, and its scripts may not fail."""
    (page, url), faults = browser, []
    listeners = {
        "request": lambda r: r.url.startswith((url, "data:")) or faults.append(r.url),
        "pageerror": lambda error: faults.append(error),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    page.set_viewport_size({"width": 1280, "height": 900})
    page.goto(url)
    expect(page.locator("#about-rival")).to_contain_text("Trained to")
    choose(page, "Compare with", "")
    yield page
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert faults == []


def choose(page, label, model):
    page.get_by_label(label, exact=True).select_option(model)
    about = page.locator("#about-version" if label == "Version" else "#about-rival")
    expect(about).to_contain_text("Trained to" if model else "Choose a second")
    if not model:
        expect(page).not_to_have_title(re.compile(" and "))


def fill(page, **values):
    for name, value in values.items():
        page.locator(f"#{name}").fill(str(value))


def go(page, tab=None):
    """Press the button, and return each model's images."""
    if tab:
        page.get_by_role("tab", name=tab).click()
    with page.expect_response("**/api/answer/*"):
        page.locator(".primary").click()
    return shown(page)


def shown(page):
    expect(page.locator("#latest .tiles").first).to_be_visible()
    expect(page.locator("#latest .waiting")).to_have_count(0)
    return [
        [pixels(image.get_attribute("src")) for image in column.locator("img").all()]
        for column in page.locator("#latest .columns > section").all()
    ]


def pixels(url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))


def upload(page, file):
    page.locator("#file").set_input_files(file)
    expect(page.locator("#upload figcaption")).to_have_text(file.name)
    expect(page.locator("#upload")).to_be_visible()


def stroke(page, canvas, *points):
    page.locator(canvas).scroll_into_view_if_needed()
    box = page.locator(canvas).bounding_box()
    for place, (x, y) in enumerate(points):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
        if not place:
            page.mouse.down()
    page.mouse.up()


def test_it_answers_only_its_own_page_and_opens_only_its_own_models(browser, tmp_path):
    url = browser[1]
    login = ("tessera", secret.password())
    assert requests.get(f"{url}/api/models").status_code == 401
    assert_refuses_foreign_pages(f"{url}/api/models", auth=login)
    answer = requests.get(f"{url}/api/model", {"uri": str(tmp_path)}, auth=login)
    assert "was not started with" in answer.json()["error"]


def test_drawing_takes_every_setting_and_says_what_made_each_image(page, tmp_path):
    expect(page.locator("#about-version")).to_contain_text("at 32 px, from")
    example = page.locator("#examples button").first
    example.click()
    expect(page.get_by_label("Prompt", exact=True)).to_have_value(example.inner_text())
    page.get_by_role("button", name="New", exact=True).click()
    expect(page.get_by_label("Seed")).not_to_have_value("0")
    page.get_by_text("More settings").click()
    settings = {"seed": 5, "guidance": 3, "temperature": 0.8, "top_k": 40, "top_p": 0.9}
    settings |= {"best_of": 3, "negative_prompt": "a blue square"}
    fill(page, prompt=PROMPT, n=2, **settings)
    (drawn,) = go(page)
    assert np.array_equal(drawn, np.stack(load_bundle(MODEL).generate(PROMPT, 2, **settings)))
    expect(page.locator("#latest")).to_contain_text(f"“{PROMPT}”pair v2seed 5 · guidance 3")

    with page.expect_download() as saved:
        page.get_by_role("link", name="Save").first.click()
    assert saved.value.suggested_filename.startswith("pair-v2_a-red-circle_seed5_")
    origin = origin_of(saved.value.path())
    assert (origin["model"], origin["prompt"], origin["seed"]) == (MODEL, PROMPT, 5)

    page.get_by_text("Share or repeat").click()
    again = tessera_json_here(
        *shlex.split(page.locator(".command").inner_text())[1:], "--out", tmp_path
    )
    assert np.array_equal(Image.open(tmp_path / again["images"][0]["file"]), drawn[0])
    link = page.get_by_role("link", name="Link to these settings").evaluate("a => a.href")
    page.goto("about:blank")
    page.goto(link)
    expect(page.get_by_label("Top-k")).to_have_value("40")
    assert np.array_equal(go(page)[0], drawn)


def test_two_versions_stand_side_by_side_and_a_switch_loses_nothing(page):
    fill(page, prompt=PROMPT, guidance=4, n=1)
    page.locator("#prompt").press("Enter")
    (before,) = shown(page)
    choose(page, "Version", PLAIN)
    expect(page.locator("#latest h3")).to_have_text(["pair v2", "pair v1"])
    kept, other = shown(page)
    assert np.array_equal(kept, before)
    assert np.array_equal(other, np.stack(load_bundle(PLAIN).generate(PROMPT, guidance=4)))
    expect(page.get_by_role("tab", selected=True)).to_have_text("Draw")
    expect(page.get_by_label("Guidance")).to_have_value("4")

    page.get_by_role("tab", name="Draw").press("ArrowRight")
    expect(page.get_by_role("tab", selected=True)).to_have_text("Edit")
    page.get_by_role("tab", name="Upscale").click()
    expect(page.locator("#lacking")).to_contain_text("pair v1 was not trained to upscale")
    expect(page.locator(".primary")).to_be_disabled()

    choose(page, "Compare with", FLOW)
    page.get_by_role("tab", name="Draw").click()
    page.get_by_text("More settings").click()
    fill(page, steps=3, top_k=5)
    _, flow = go(page)
    assert np.array_equal(flow, np.stack(load_bundle(FLOW).generate(PROMPT, guidance=4, steps=3)))
    expect(page.locator("#earlier article")).to_have_count(1)
    page.get_by_role("button", name="Clear these").click()
    expect(page.locator("#earlier article")).to_have_count(0)


def test_a_prompt_stays_text_and_its_unseen_words_and_lost_end_are_noted(page):
    fill(page, prompt="<img src=x> " + "a red circle " * 9, n=1)
    go(page)
    expect(page.locator("#latest h2")).to_contain_text("<img src=x>")
    expect(page.locator("#latest")).to_contain_text('never saw "img"')
    expect(page.locator("#latest")).to_contain_text("too long for the model, which ignores")


@pytest.mark.parametrize(("mode", "side"), [("double", 32), ("low-level", 16)])
def test_upscaling_has_both_modes_and_shows_the_whole_image_beside_its_input(
    page, images, mode, side
):
    page.get_by_role("tab", name="Upscale").click()
    expect(page.locator("#lacking")).to_contain_text("no better than bicubic interpolation")
    upload(page, file := images / "0.png")
    page.locator(f"[value={mode}]").check()
    ((given, drawn),) = go(page)
    assert given.shape == (side, side, 3)
    assert np.array_equal(drawn, load_bundle(MODEL).upscale(file, mode=mode)[0])
    first, second = (each.bounding_box() for each in page.locator("#latest img").all())
    assert first["y"] == second["y"] and second["width"] == second["height"]


def test_a_caption_goes_with_its_upload_and_a_bad_file_is_named(page, images, tmp_path):
    page.get_by_role("tab", name="Caption").click()
    page.locator(".primary").click()
    expect(page.get_by_role("alert")).to_have_text("Add an image first.")
    upload(page, file := images / "0.png")
    go(page)
    expect(page.locator("#latest")).to_contain_text(load_bundle(MODEL).caption(file)[0])
    upload(page, images / "1.png")
    expect(page.locator("#latest article")).to_have_count(0)
    (text := tmp_path / "notes.png").write_text("not an image")
    page.locator("#file").set_input_files(text)
    expect(page.get_by_role("alert")).to_contain_text("Cannot read notes.png: ")
    expect(page.locator("#upload")).to_be_hidden()


def test_ranking_names_the_winner_and_takes_an_image_that_was_drawn(page, images):
    fill(page, prompt=PROMPT, n=1)
    go(page)
    page.get_by_role("button", name="Enlarge No. 0").click()
    page.get_by_role("button", name="Close").click()
    page.get_by_role("button", name="Enlarge No. 0").click()
    page.get_by_role("dialog").get_by_role("button", name="Rank").click()
    page.get_by_role("button", name="Remove pair-v2").click()
    files = [images / "0.png", images / "20.png"]
    page.locator("#files").set_input_files(files)
    expect(page.locator("#candidates li")).to_have_count(2)
    go(page)
    best = files[np.argmax(load_bundle(MODEL).rank(PROMPT, files))]
    expect(page.locator("#latest .answer")).to_have_text(f"{best.name} fits best.")


def test_edges_are_shown_and_come_from_an_image_or_the_sketch_pad(page, images):
    page.get_by_role("tab", name="Follow edges").click()
    fill(page, prompt=PROMPT, n=1)
    upload(page, file := images / "0.png")
    ((_, edges, drawn),) = go(page)
    assert edges.any()
    assert np.array_equal(drawn, load_bundle(MODEL).generate(PROMPT, edges=file)[0])
    page.get_by_label("A sketch").check()
    stroke(page, "#sketch", (0.1, 0.1), (0.9, 0.9))
    page.locator("#sketch-clear").click()
    stroke(page, "#sketch", (0.2, 0.52), (0.8, 0.52))
    stroke(page, "#sketch", (0.5, 0.1), (0.5, 0.9))
    page.locator("#sketch-undo").click()
    ((edges, _),) = go(page)
    assert set(np.nonzero(edges)[0]) == {16}


def test_the_page_and_its_sketch_pad_follow_the_shape_of_an_oblong_model(page):
    choose(page, "Version", FLOW)
    expect(page.locator("#about-version")).to_contain_text("at 48 by 32 px")
    page.get_by_role("tab", name="Follow edges").click()
    page.get_by_label("A sketch").check()
    fill(page, prompt=PROMPT, n=1)
    stroke(page, "#sketch", (0.52, 0.1), (0.52, 0.9))
    box = page.locator("#sketch").bounding_box()
    assert box["width"] / box["height"] == pytest.approx(1.5, abs=0.01)
    ((edges, drawn),) = go(page)
    assert set(np.nonzero(edges)[1]) == {24}
    assert drawn.shape == (32, 48, 3)


def test_editing_redraws_what_is_painted_or_with_a_flow_model_everything(page, images):
    page.get_by_role("tab", name="Edit").click()
    upload(page, file := images / "0.png")
    fill(page, prompt=PROMPT, n=1, brush=0.3)
    stroke(page, "#mask", (0.1, 0.2), (0.9, 0.2))
    stroke(page, "#mask", (0.1, 0.9), (0.9, 0.9))
    page.locator("#mask-undo").click()
    ((given, _, drawn),) = go(page)
    assert np.array_equal(drawn[16:], given[16:]) and (drawn[:16] != given[:16]).any()
    page.locator("#mask-clear").click()
    page.locator(".primary").click()
    expect(page.get_by_role("alert")).to_contain_text("Paint over the part")
    choose(page, "Version", FLOW)
    fill(page, strength=0.3)
    ((_, drawn),) = go(page)
    assert np.array_equal(drawn, load_bundle(FLOW).generate(PROMPT, image=file, strength=0.3)[0])


def test_nothing_is_out_of_view_on_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    choose(page, "Compare with", PLAIN)
    fill(page, prompt=PROMPT)
    assert [len(column) for column in go(page)] == [4, 4]
    for each in page.locator("select:visible, [role=tab], #latest img").all():
        box = each.bounding_box()
        assert box["x"] >= 0 and box["x"] + box["width"] <= 360
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_size_is_chosen_among_the_models_buckets(page):
    expect(page.get_by_label("Size", exact=True)).to_be_hidden()
    choose(page, "Version", BUCKETS)
    fill(page, prompt=PROMPT)
    assert go(page)[0][0].shape == (24, 40, 3)
    page.get_by_label("Size", exact=True).select_option("24 by 40 px")
    wanted = load_bundle(BUCKETS, "cpu").generate(PROMPT, 4, width=24, height=40)
    assert np.array_equal(go(page)[0], wanted)
    page.get_by_role("tab", name="Edit").click()
    expect(page.get_by_label("Size", exact=True)).to_be_hidden()
