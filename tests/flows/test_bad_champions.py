"""Ways in which a worse model could become the champion."""

import re

import pytest

from infra import tracking
from infra.tracking import registry
from infra.tracking.registry import CHAMPION, Version
from tasks.evaluation.promotion import decisions
from tests.flows.catalogue import Catalogue, card
from tests.flows.support import BRIEF, ran
from tests.support import hub_model, tessera_here


def aliases(name):
    return {a: v.number for v, names in registry.versions(name).items() for a in names}


def just_before(monkeypatch, stage, action):
    """Do something once, when the next run reaches a stage."""
    import flows.pipeline

    original = getattr(flows.pipeline, stage)

    def interrupted(*arguments):
        monkeypatch.setattr(flows.pipeline, stage, original)
        action()
        return original(*arguments)

    monkeypatch.setattr(flows.pipeline, stage, interrupted)


@pytest.fixture
def shop(tmp_path, request):
    return Catalogue(tmp_path, re.sub(r"\W", "-", request.node.name)[-60:].strip("-_"))


def test_other_sampling_settings_stay_a_challenger_whatever_the_loss(shop):
    shop.night()
    same_weights = shop.night("sampling.temperature=100")
    assert "train_dalle" not in ran(same_weights)
    shop.draw("new.png", 1003)
    better_weights = shop.night("sampling.temperature=100")
    for result in (same_weights, better_weights):
        assert not result["promoted"]
        assert (
            "(sampling.temperature is 100 against 1), which no loss can judge" in result["reason"]
        )
    assert aliases(shop.name) == {"champion": 1, "challenger": 3}

    with_the_champions_settings = shop.night()
    assert with_the_champions_settings["promoted"]
    assert "train_dalle" not in ran(with_the_champions_settings)


@pytest.mark.slow
def test_sampling_settings_are_judged_on_their_samples(shop):
    sound = ["vae.train.steps=200", "dalle.train.steps=150", "dalle.init=null"]
    sound += [f"evaluate.features={hub_model('facebook/dinov2-small')}", "evaluate.feature_size=28"]
    for number in range(2000, 2800):  # The distances differ by a tenth, which 50 images may miss.
        shop.draw(f"{number}.png", number)
    shop.night(*sound, "sampling.temperature=100")
    better = shop.night(*sound)
    assert better["promoted"], better["reason"]
    assert re.fullmatch("On .* its kernel distance is .* it is better.", better["reason"])
    noise = shop.night(*sound, "sampling.temperature=1000")
    assert not noise["promoted"]
    assert re.fullmatch("On .* its kernel distance is .* it is worse.", noise["reason"])
    assert not shop.night(*sound, "sampling.guidance=0")["promoted"]

    # A limit that the model clears by less than the noise does not pass it.
    metrics = better["stages"]["evaluate"]["metrics"]
    limit = metrics["frechet_distance"] + metrics["frechet_distance_error"]
    shop.name += "-gated"
    gated = shop.night(*sound, f"promote.max_frechet_distance={limit}")
    assert re.fullmatch("Its frechet_distance .* allowed for noise.", gated["reason"])


def test_junk_is_not_the_first_champion_and_the_last_lines_say_what_to_do(images, in_process):
    from flows.cli.train import run

    changes = [*BRIEF, "promote.allow_junk=false"]
    result = in_process.run("smoke", images, "junk", changes)
    assert (result["promoted"], result["champion"]) == (False, None)
    assert aliases("junk") == {"challenger": 1}
    assert card("junk", 1).startswith("**Held back.** Its samples are probably junk.")

    options = [f"--set={each}" for each in changes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f"{run.__module__}._run_pipeline", lambda *_: result)
        said = tessera_here("run", "smoke", "--data", images, "--name", "junk", *options).stdout
    assert "There is no champion yet" in said.splitlines()[-1]
    assert "tessera models promote models:/junk/1" in said.splitlines()[-1]

    allowed = in_process.run("smoke", images, "junk", BRIEF)
    assert allowed["reason"].endswith("pass the gates. Its samples are probably junk.")
    assert aliases("junk") == {"champion": 1}


def test_a_flow_model_that_a_linear_filter_beats_is_junk(images, in_process):
    def reason(steps):
        changes = ["data.image_size=16", "data.eval_fraction=0.3", "evaluate.samples_per_prompt=1"]
        changes += [
            f"dalle.train={{steps: {steps}, batch_size: 8}}",
            "promote.min_caption_gain=null",
        ]
        return in_process.run("flow", images, "junk-flow", changes)["reason"]

    assert re.match("Its samples are probably junk.* a linear filter gives", reason(10))
    assert reason(120) == "It is the first version to pass the gates."


GOING_BACK = {
    "rollback": lambda name: decisions.roll_back(name),
    "promote": lambda name: decisions.promote(Version(name, 1)),
    "mlflow": lambda name: tracking.client().set_registered_model_alias(name, CHAMPION, "1"),
}


@pytest.mark.parametrize("how", GOING_BACK)
def test_a_rollback_during_training_stands(shop, monkeypatch, how):
    shop.night()
    shop.draw("new.png", 1003)
    assert shop.night()["promoted"]
    shop.draw("newer.png", 1004)
    # The latest moment: the run has already found that it beats version 2.
    just_before(monkeypatch, "register", lambda: GOING_BACK[how](shop.name))
    child = shop.night("promote.when=always")
    assert f"descends from models:/{shop.name}/2, which a person rolled back" in child["reason"]
    assert aliases(shop.name) == {"champion": 1, "challenger": 3}


def test_a_rollback_holds_for_grandchildren_until_a_person_lifts_it(shop):
    shop.night()
    shop.draw("new.png", 1003)
    second = shop.night()
    decisions.roll_back(shop.name)
    by_folder = shop.night(f"dalle.init={second['stages']['register']['uri']}")
    grandchild = shop.night(f"dalle.init={by_folder['model']}")
    for result in (by_folder, grandchild):
        assert "which a person rolled back" in result["reason"]

    shop.draw("newer.png", 1004)
    assert shop.night()["promoted"]  # It goes on from version 1.
    decisions.promote(registry.resolve(by_folder["model"]))
    shop.draw("newest.png", 1005)
    assert shop.night("promote.when=always")["promoted"]


def test_rolling_back_sampling_settings_does_not_stop_retraining(shop):
    shop.night()
    shop.night("sampling.guidance=9", "promote.when=always")
    decisions.roll_back(shop.name)
    shop.draw("new.png", 1003)
    assert shop.night()["promoted"]


@pytest.mark.parametrize(("steps", "rivals_steps", "how"), [(60, 15, "better"), (15, 60, "worse")])
def test_the_later_of_two_runs_is_compared_with_the_earlier(
    shop, monkeypatch, steps, rivals_steps, how
):
    def train(steps):
        return shop.night("dalle.init=null", f"dalle.train.steps={steps}")

    just_before(monkeypatch, "register", lambda: train(rivals_steps))
    later = train(steps)
    assert re.search(f"that of models:/{shop.name}/1 is .* it is {how}.$", later["reason"])
    wanted = {"champion": 2} if how == "better" else {"champion": 1, "challenger": 2}
    assert aliases(shop.name) == wanted
    assert later["reason"] in card(shop.name, 2)


def test_the_gates_are_not_passed_on_images_that_the_model_has_seen(shop):
    leaky = [f"data.eval_source={shop.folder}/captions.jsonl", "promote.max_image_loss=100"]
    result = shop.night(*leaky)
    assert not result["promoted"]
    assert re.match(r"Only 0 of the \d+ held-out images are new to it", result["reason"])
