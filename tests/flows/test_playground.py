"""The playground, in a real browser. Each control is used, and checked against the bundle."""

import base64
import io
import re
import shlex
from importlib import resources
from types import SimpleNamespace

import numpy as np
import pytest
import requests
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image, ImageDraw
from playwright.sync_api import expect

from benchmarks.published.pipelines import random_pipeline
from infra.services import secret
from models.request import SETTINGS
from tasks import load_bundle
from tasks.inference.origins import origin_of
from tasks.inference.playground.model_cache import short_name
from tasks.inference.publishing.export import export_model
from tests.flows.support import BRIEF, assert_refuses_foreign_pages, chromium, serving
from tests.frames import write_frames
from tests.in_process import InProcess
from tests.support import TESSERA, tessera_json_here

pytestmark = pytest.mark.slow

PLAIN, MODEL, FLOW = "models:/pair/1", "models:/pair/2", "models:/pair-flow/1"
BUCKETS = "models:/pair-buckets/1"
PROMPT = "a red circle"


@pytest.fixture(scope="module")
def unregistered(pair, tmp_path_factory):
    """Two exports whose folders have one name, and a pipeline with an adapter."""
    folder = tmp_path_factory.mktemp("models")
    export_model(PLAIN, folder / "monday/model")
    export_model(MODEL, folder / "tuesday/model")
    pipeline = random_pipeline("klein")
    pipeline.save_pretrained(folder / "klein")
    adapter = LoraConfig(r=4, lora_alpha=4, target_modules=["to_v"], init_lora_weights=False)
    pipeline.transformer.add_adapter(adapter)
    weights = get_peft_model_state_dict(pipeline.transformer)
    pipeline.save_lora_weights(folder, weights, weight_name="style.safetensors")
    return SimpleNamespace(
        monday=f"{folder}/monday/model",
        tuesday=f"{folder}/tuesday/model",
        base=f"hf:{folder}/klein",
        tuned=f"hf:{folder}/klein+{folder}/style.safetensors",
    )


@pytest.fixture(scope="module")
def browser(pair, images, unregistered, tmp_path_factory):
    changes = [*BRIEF, "sampling.steps=2", "data.image_width=48"]
    changes += ["dalle.tasks.edges_to_image=1", "evaluate.task_samples=2"]
    with pytest.MonkeyPatch.context() as patch:
        run = InProcess(patch).run
        run("flow", images, "pair-flow", changes)
        frames = write_frames(tmp_path_factory.mktemp("frames"))
        run("flow", frames, "pair-buckets", [*BRIEF, "sampling.steps=2", "data.fit=bucket"])
    command = [TESSERA, "playground", MODEL, FLOW, BUCKETS]
    command += [unregistered.monday, unregistered.tuesday, unregistered.tuned]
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


def assert_saved_image_repeats(page, model, tmp_path):
    """Save the last image, draw it again from that file, and return what the file says."""
    with page.expect_download() as saved:
        page.locator("#latest").get_by_role("link", name="Save").last.click()
    (row,) = tessera_json_here("repeat", model, saved.value.path(), "--out", tmp_path)["images"]
    assert np.array_equal(Image.open(tmp_path / row["file"]), shown(page)[-1][-1])
    return origin_of(saved.value.path())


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
    assert origin.items() >= (settings | {"task": "generate", "width": 32}).items()
    assert_saved_image_repeats(page, "models:/pair@champion", tmp_path)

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
    expect(page.locator("#latest h3")).to_have_text(["pair v1"])
    expect(page.locator("#earlier h3")).to_have_text(["pair v2"])
    (other,) = shown(page)
    assert np.array_equal([pixels(page.locator("#earlier img").get_attribute("src"))], before)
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
    expect(page.locator("#earlier article")).to_have_count(2)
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
    page, images, mode, side, tmp_path
):
    fill(page, prompt="what the other tab drew")
    page.get_by_role("tab", name="Upscale").click()
    expect(page.locator("#lacking")).to_contain_text("no better than bicubic interpolation")
    upload(page, file := images / "0.png")
    page.locator(f"[value={mode}]").check()
    ((given, drawn),) = go(page)
    assert given.shape == (side, side, 3)
    assert np.array_equal(drawn, load_bundle(MODEL).upscale(file, mode=mode)[0])
    first, second = (each.bounding_box() for each in page.locator("#latest img").all())
    assert first["y"] == second["y"] and second["width"] == second["height"]
    page.get_by_label("What it shows").fill(PROMPT)
    go(page)
    expect(page.locator("#latest h2")).to_have_text(f"“{PROMPT}”")
    origin = assert_saved_image_repeats(page, MODEL, tmp_path)
    assert (origin["task"], origin["mode"], origin["prompt"]) == ("upscale", mode, PROMPT)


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
    expect(page.get_by_role("alert")).to_have_text(
        "Cannot read notes.png: it is not an image. Choose a PNG, JPEG or WebP file."
    )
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


def test_editing_redraws_what_is_painted_or_with_a_flow_model_everything(page, images, tmp_path):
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
    assert assert_saved_image_repeats(page, FLOW, tmp_path)["strength"] == 0.3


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


def test_folders_have_names_of_their_own_and_images_stay_under_the_right_one(page, unregistered):
    choose(page, "Version", unregistered.monday)
    choose(page, "Compare with", unregistered.tuesday)
    expect(page).to_have_title(re.compile("monday/model and tuesday/model"))
    fill(page, prompt=PROMPT, n=1)
    monday, tuesday = go(page)
    expect(page.locator("#latest h3")).to_have_text(["monday/model", "tuesday/model"])

    held = []  # The next model is slow to open.
    page.route("**/api/model?*", lambda route: held.append(route), times=1)
    with page.expect_request("**/api/model?*"):
        page.get_by_label("Version", exact=True).select_option(FLOW)
    expect(page.locator("#latest img")).to_have_count(0)
    expect(page.locator("#earlier h3")).to_have_text(["monday/model", "tuesday/model"])
    held[0].continue_()
    expect(page.locator("#latest h3")).to_have_text(["pair-flow v1", "tuesday/model"])
    flow, kept = shown(page)
    assert np.array_equal(flow, load_bundle(FLOW).generate(PROMPT))
    assert np.array_equal(kept, tuesday) and not np.array_equal(kept, monday)


def test_the_form_has_a_field_for_every_setting_that_is_not_an_image():
    html = (resources.files("tasks.inference.playground") / "static/index.html").read_text()
    wanted = {name for name, setting in SETTINGS.items() if not setting.is_image}
    assert wanted - set(re.findall(r'name="(\w+)"', html)) == {"batch_size"}


def test_checkpoints_are_named_by_what_tells_them_apart():
    uris = ["/a/k1/checkpoints/step-9", "/a/k2/checkpoints/step-9", "/a/k2/checkpoints/step-5"]
    names = [short_name(uri, uris) for uri in uris]
    assert names == ["k1/…/step-9", "k2/…/step-9", "step-5"]


def test_the_brush_paints_only_what_the_model_keeps(page, images, tmp_path):
    Image.open(images / "0.png").resize((192, 64)).save(file := tmp_path / "wide.png")
    page.get_by_role("tab", name="Edit").click()
    upload(page, file)
    expect(page.get_by_text("The dimmed part is cropped away")).to_be_visible()
    whole, kept = (page.locator(each).bounding_box() for each in ("#upload img", "#kept"))
    assert kept["width"] == pytest.approx(whole["width"] / 3, abs=1)
    fill(page, prompt=PROMPT, n=1, brush=0.1)
    stroke(page, "#mask", (0.05, 0.5), (0.2, 0.5))
    page.locator(".primary").click()
    expect(page.get_by_role("alert")).to_contain_text("Paint over the part")

    # Beside a model that keeps more, the paint still stops where the dimming starts.
    choose(page, "Compare with", FLOW)
    expect(page).to_have_title(re.compile(" and "))
    stroke(page, "#mask", (0.45, 0.5), (0.05, 0.5))
    for (given, _, drawn), first in zip(go(page), (0, 8), strict=True):
        changed = np.nonzero((given != drawn).any((0, 2)))[0]
        assert (changed.min(), changed.max()) == pytest.approx((first, first + 15), abs=1)
    assert "wide" not in str(assert_saved_image_repeats(page, FLOW, tmp_path))


def test_shading_leaves_the_lines_of_a_sketch_single(page, tmp_path):
    page.get_by_role("tab", name="Follow edges").click()
    fill(page, prompt=PROMPT, n=1)
    paper = Image.new("L", (256, 256), 250)
    pencil = ImageDraw.Draw(paper)
    pencil.rectangle((64, 140, 192, 220), 120)
    pencil.line((30, 52, 226, 52), 30, 3)
    paper.save(file := tmp_path / "pencil.png")
    upload(page, file)
    ((_, from_file, _),) = go(page)

    page.get_by_label("A sketch").check()
    stroke(page, "#sketch", (0.1, 0.2), (0.9, 0.2))
    rows = np.arange(0.55, 0.86, 1 / 32)
    stroke(page, "#sketch", *((x, y) for y in rows for x in (0.25, 0.75, 0.25)))
    ((from_pad, _),) = go(page)
    for edges in (from_file, from_pad):
        line, top, bottom = np.nonzero(edges[:, 16])[0]
        assert (line, top, bottom) == pytest.approx((6, 17, 27), abs=1)
    assert_saved_image_repeats(page, MODEL, tmp_path)


def test_advice_can_be_followed_and_mistakes_are_put_in_the_forms_words(page):
    choose(page, "Version", FLOW)
    page.get_by_role("tab", name="Caption").click()
    advice = (
        "pair-flow v1 is a flow model, which cannot learn to write captions. A transformer can."
    )
    expect(page.locator("#lacking")).to_have_text(advice)
    page.get_by_role("tab", name="Upscale").click()
    expect(page.locator("#lacking")).to_contain_text("--set dalle.tasks.super_resolution=1")

    choose(page, "Version", MODEL)
    page.get_by_role("tab", name="Draw").click()
    page.get_by_text("More settings").click()
    fill(page, best_of=2, seed="1e3")
    page.get_by_text("More settings").click()
    expect(page.locator("#more summary")).to_contain_text("best of 2")
    page.locator(".primary").click()
    problem = page.locator("#latest .failure")
    expect(problem).to_have_text("Cannot keep 4 images out of 2. Raise Best of.")
    fill(page, prompt="a" * 100_001)
    page.locator(".primary").click()
    expect(problem).to_have_text("Prompt should have at most 100000 characters.")


def test_a_pipeline_takes_any_size_and_strength_and_stands_beside_its_base(
    page, unregistered, tmp_path
):
    expect(page.get_by_label("Adapter strength")).to_be_hidden()
    page.get_by_text("More settings").click()
    expect(page.get_by_label("Extrapolate")).to_be_hidden()
    expect(page.locator("#rival [value=base]")).to_be_disabled()
    choose(page, "Version", unregistered.tuned)
    page.get_by_label("Compare with").select_option(label="Its untuned base")
    expect(page.locator("#about-rival")).to_contain_text("adapter switched off")
    page.get_by_label("Size", exact=True).select_option(label="Another size…")
    settings = {"width": 80, "height": 48, "steps": 5, "extrapolate": 0.4}
    fill(page, prompt=PROMPT, n=1, adapter_strength=0.5, **settings)
    tuned, base = go(page)
    names = ["style.safetensors", "The base of style.safetensors"]
    expect(page.locator("#latest h3")).to_have_text(names)
    wanted = load_bundle(unregistered.tuned).generate(PROMPT, adapter_strength=0.5, **settings)
    assert np.array_equal(tuned, wanted) and not np.array_equal(tuned, base)
    assert np.array_equal(base, load_bundle(unregistered.base).generate(PROMPT, **settings))
    origin = assert_saved_image_repeats(page, unregistered.tuned, tmp_path)
    assert origin.items() >= (settings | {"adapter_strength": 0}).items()


def test_long_work_shows_its_progress_and_stops_when_cancelled_or_left(page, unregistered):
    """The work would take many minutes, and the server does one thing at a time."""
    for stop in (page.get_by_role("button", name="Cancel").click, page.reload):
        choose(page, "Version", unregistered.tuned)
        page.get_by_label("Size", exact=True).select_option(label="Another size…")
        page.locator("#more").evaluate("details => details.open = true")
        fill(page, prompt=PROMPT, n=16, width=256, height=256, steps=1000)
        page.locator(".primary").click()
        expect(page.locator("#latest .waiting")).to_contain_text(re.compile(r"%, about .* left"))
        assert 0 < page.get_by_role("progressbar").evaluate("bar => bar.value") < 1
        stop()
        expect(page.locator("#latest .waiting")).to_have_count(0)
    expect(page.locator("#about-rival")).to_contain_text("Trained to")
