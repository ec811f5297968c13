"""A value is read by the type of its setting, and never guessed from its looks."""

import functools
import json

import pytest
import yaml

from flows.config import RunConfig, load_config, recipes
from flows.config.variants import variants
from infra.errors import UserError


def smoke(*overrides):
    return load_config("smoke", overrides=overrides)


def setting(run, key):
    return functools.reduce(getattr, key.split("."), run)


@pytest.fixture
def from_file(tmp_path):
    def load(content, *overrides, encoding="utf-8"):
        (tmp_path / "run.yaml").write_bytes(content.encode(encoding))
        return load_config(str(tmp_path / "run.yaml"), overrides=overrides)

    return load


def nested(key, text):
    """A file in which the value is on the last line."""
    lines = [f"{'  ' * depth}{name}:" for depth, name in enumerate(key.split("."))]
    return "recipe: smoke\n" + "\n".join(lines) + f" {text}\n"


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        *[("name", each, each) for each in ("0700", "2024_06", "1.10", "no", "1e3", "0x10")],
        *[("data.version", each, each) for each in ("1.10", "007", "2024-06-01", "1:30", "on")],
        ("data.caption_column", "yes", "yes"),
        ("data.caption_column", "null", None),
        ("data.source", r"C:\new\table", r"C:\new\table"),
        ("data.source", "[2024_06, 010]", ("2024_06", "010")),
        ("vae.reuse", "hf:a/b#vqvae", "hf:a/b#vqvae"),
        ("evaluate.prompts", "[no, 1.10, null, ~, why?]", ("no", "1.10", "null", "~", "why?")),
        ("evaluate.prompts", """["a, b #1", 'it''s: c']""", ("a, b #1", "it's: c")),
        ("evaluate.prompts", "off", ("off",)),
        ("evaluate.prompts", '"a cat, asleep"', ("a cat, asleep",)),
        ("evaluate.prompts", "null", ()),
        ("seed", "010", 10),
        ("seed", "0x10", 16),
        ("seed", "1_000", 1000),
        ("seed", "1e4", 10_000),
        ("seed", "'7'", 7),
        ("seed", "7 #1 is the best", 7),
        ("data.channels", "1", 1),
        ("data.max_samples", "~", None),
        ("data.max_samples", "", None),
        ("dalle.train.lr", "1e-4", 0.0001),
        ("dalle.train.hours", "010", 10.0),
        *[("dalle.mirror", each, True) for each in ("on", "Yes", "TRUE", "1")],
        *[("compute.compile", each, False) for each in ("off", "no", "False")],
        ("compute.compile", "auto", "auto"),
    ],
)
def test_a_file_and_an_override_read_a_value_alike(from_file, key, text, expected):
    for run in (from_file(nested(key, text)), smoke(f"{key}={text}")):
        assert setting(run, key) == expected
        assert type(setting(run, key)) is type(expected)


@pytest.mark.parametrize(
    ("key", "text", "advice"),
    [
        ("dalle.train.hours", "1:30", "1.5 for one and a half"),
        ("dalle.train.hours", "1:30:00.5", "1.5 for one and a half"),
        ("dalle.train.hours", "1,5", "1.5 for one and a half"),
        ("dalle.train.hours", "yes", "a number or null"),
        ("dalle.train.hours", "inf", "a number or null"),
        ("dalle.train.steps", "10,000", "without a separator"),
        ("dalle.train.steps", "10.000", "without a separator"),
        ("dalle.train.steps", "2.5", "a whole number"),
        ("dalle.train.steps", "true", "a whole number"),
        ("dalle.train.lr", "null", "a number"),
        ("dalle.mirror", "maybe", "true or false"),
        ("data.background", "[0, 0]", "a list of 3"),
        ("evaluate.guidances", "1,5", "a list in brackets"),
        ("evaluate.prompts", "[style: a cat]", "put it in quotes"),
        ("evaluate.prompts", "[“a cat, asleep”]", "Curly quotes"),
        ("curate.drop_captions", r'["\bcat\b"]', "Use single quotes"),
        ("curate.keep", r'["C:\new\table.txt"]', "Use single quotes"),
    ],
)
def test_a_value_that_is_ambiguous_or_of_another_type_is_refused(from_file, key, text, advice):
    line = 2 + key.count(".")
    with pytest.raises(UserError, match=f"run.yaml, line {line}: {key} .*{advice}"):
        from_file(nested(key, text))
    with pytest.raises(UserError, match=f"^{key} .*{advice}"):
        smoke(f"{key}={text}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("data:\n  fit: pad\nseed: 1\ndata:\n  channels: 1", "data twice, on lines 1 and 4"),
        ("data:\n  fit: pad\n  fit: crop", "fit twice, on lines 2 and 3"),
        ('{"seed": 1, "seed": 2}', "seed twice, on line 1"),
        ("data.fit: pad\ndata.fit: crop", "data.fit twice, on lines 1 and 2"),
        ("data.fit: pad\ndata:\n  fit: crop", "data.fit twice, on lines 1 and 3"),
        ("vae:\n  train.lr: 1\nvae.train:\n  lr: 2", "twice, on lines 2 and 4"),
        ("evaluate:\n  prompts:\n  - a cat #1", "line 3: .* takes '#1' for a comment"),
        ("data:\n  caption_template: #{id}", "line 2: .* takes '#{id}' for a comment"),
        ("data:\n  caption_template: {title}", "line 2: .*put it in quotes"),
        ("data:\n  caption_template: {colour} {title}", "line 2 is not valid YAML.*single quotes"),
        ("curate:\n  caption_prompt: Say: what", "line 2 is not valid YAML.*single quotes"),
        ("curate:\n  caption_prompt: null", "line 2: curate.caption_prompt cannot be 'null'"),
        ("curate:\n  drop_paths:\n  - */old/*", "line 3 is not valid YAML.*single quotes"),
        ("curate:\n  drop_captions:\n  - !sale now", "line 3: YAML takes !sale for a tag"),
        ("curate:\n  keep: a.png, b.png", "line 2: .*a list in brackets"),
        ("curate:\n  keep:\n    a.png\n    b.png", "line 3: .*a list in brackets"),
        ("curate:\n  keep:\n  - a.png\n  -\n", "line 4: curate.keep cannot be ''"),
        ("curate:\n  keep: [a.png\nseed: 1\n", "line 2 is not valid YAML"),
        ('data:\n  source: "C:\\Users\\me"', "line 2 is not valid YAML.*single quotes"),
        ("data:\n  source: ‘photos’", "line 2: .*Curly quotes"),
        ("data:\n\tfit: pad", "line 2 is not valid YAML.*spaces, not tabs"),
        ("name:\xa0birds\nseed: 1", "line 2 is not valid YAML.*non-breaking space"),
        ("data:\n  <<: pad", "line 2: << takes an alias"),
        ("dalle:\n  lora: null", "line 2: dalle.lora cannot be 'null'"),
        ("dalle.train.setps: 7", r"no setting dalle.train.setps. Did you mean dalle.train.steps\?"),
        ('{"model_type": "vae", "lr": 1, "lr": 2}', "lr is given twice"),
    ],
)
def test_a_mistake_in_a_file_gets_one_line_that_says_where_it_is(from_file, content, message):
    with pytest.raises(UserError, match=message) as caught:
        from_file(content)
    assert "\n" not in str(caught.value)


def test_dotted_keys_join_the_groups_beside_them(from_file):
    run = from_file(
        "recipe: smoke\ndalle.train.steps: 7\ndalle:\n  train:\n  model.width: 128\n"
        "dalle.train: {lr: 0.5}\nvae:\n  train:\n    # steps: 9\n"
    )
    assert (run.dalle.train.steps, run.dalle.train.lr, run.dalle.model.width) == (7, 0.5, 128)
    assert run.vae == smoke().vae
    assert "dalle.train.steps" in run.given - run.from_recipe
    assert smoke("dalle={train.steps: 7}").dalle.train.steps == 7


def test_a_groups_own_keys_win_over_merged_ones_and_the_first_merged_over_the_next(from_file):
    run = from_file(
        "vae.train: &shared {steps: 5, lr: 0.1, batch_size: 2}\nvae.train.beta1: 0.5\n"
        "dalle:\n  train: {steps: 6, <<: [{lr: 0.2}, *shared]}\n"
    )
    train = run.dalle.train
    assert (train.steps, train.lr, train.batch_size, train.beta1) == (6, 0.2, 2, 0.9)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_line_ends_tabs_and_comments_change_nothing(from_file, encoding, newline):
    lines = ["name:\t0700\t", "evaluate: #mine", "  prompts:", "  - crème\t# 1", "  - “Hi” to you"]
    run = from_file(newline.join(lines), encoding=encoding)
    assert (run.name, run.evaluate.prompts) == ("0700", ("crème", "“Hi” to you"))
    with pytest.raises(UserError, match=r"line 6: .*'#2'"):
        from_file(newline.join([*lines, "  - crème brûlée #2"]), encoding=encoding)


@pytest.mark.parametrize("recipe", recipes())
def test_a_stored_config_reads_back_as_it_was(from_file, recipe):
    texts = ["no", "1.10", "1e3", "null", "a cat #1", "“curly”", "🐦", r"\bcat\b", "a\nb"]
    stored = load_config(recipe, name="0700").model_dump(mode="json")
    stored["evaluate"]["prompts"] = texts
    for content in (yaml.safe_dump(stored), json.dumps(stored, indent="\t")):
        assert from_file(content).model_dump(mode="json") == stored


def test_a_version_keeps_the_type_that_it_has_in_stored_keys(from_file):
    assert from_file("data: {version: 3}").data.version == 3
    assert smoke("data={version: 3}").data.version == 3
    assert from_file("data: {version: '3'}").data.version == "3"
    assert smoke("data.version=3").data.version == "3"


def test_values_from_python_keep_their_types():
    run = RunConfig.of({"data": {"version": 3, "caption_column": "null", "background": (1, 2, 3)}})
    assert (run.data.version, run.data.caption_column) == (3, "null")
    assert run.data.background == (1, 2, 3)


@pytest.mark.parametrize(
    "text",
    [
        *("a cat #1", "style: a cat", "*/old/*", "a cat, asleep", "{colour} {title}", "a=b"),
        *("[0-9]+", "!sale", "&c", "@me", "100%", "- a", '"Hi" to "you"', "'tis", " art ", "~"),
    ],
)
def test_text_in_an_override_is_taken_as_typed(text):
    run = smoke(f"evaluate.prompts={text}", f"data.caption_template={text}")
    assert (run.evaluate.prompts, run.data.caption_template) == ((text,), text)


def test_spaces_may_surround_the_equals_sign():
    assert smoke("data.caption_column = text").data.caption_column == "text"


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["a", "b", "c"], ("a", "b", "c")),
        (["[a, b]", "c"], ("a", "b", "c")),
        (["[a]", "[b]"], ("b",)),
        (["a", "[]", "b"], ("b",)),
    ],
)
def test_entries_add_up_and_replace_the_files_list(from_file, texts, expected):
    overrides = [f"curate.keep={each}" for each in texts]
    assert from_file("curate: {keep: [z]}", *overrides).curate.keep == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["curate.keep=a", "curate.keep=[b]"], "set to 'a' and then to"),
        (["data.source=a", "data.source=b"], "set to 'a' and then to"),
        (["curate.keep="], "has no value"),
        (["curate.keep=[a, b"], "not valid YAML"),
        (["evaluate.prompts=[a cat #1, a dog]"], "not valid YAML"),
        (["dalle.lora="], "is a group of settings"),
        (["curate.caption_prompt=null"], "cannot be None"),
    ],
)
def test_an_override_that_could_lose_a_value_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        smoke(*overrides)


@pytest.mark.parametrize(
    ("key", "listed", "expected"),
    [
        ("data.version", "1.10, 1.1, no,", ["1.10", "1.1", "no"]),
        ("data.caption_template", "{a} {b},a #1,style: {a}", ["{a} {b}", "a #1", "style: {a}"]),
        ("data.caption_template", "it's {a},'{a}, {b}',\"]\"", ["it's {a}", "{a}, {b}", "]"]),
        ("curate.drop_paths", "*/a/*,[b, 'c]']", [("*/a/*",), ("b", "c]")]),
        ("data.max_samples", "010,null", [10, None]),
    ],
)
def test_a_sweep_reads_each_value_as_an_override_in_place_of_the_one_set(key, listed, expected):
    found = variants("smoke", "", "", [f"{key}=5"], [f"{key}={listed}"])
    assert [setting(each.run, key) for each in found] == expected
    assert [setting(smoke(*each.overrides), key) for each in found] == expected


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ("dalle.train.hours=1,1:30", "cannot be '1:30'"),
        ("seed=1,,2", "should be KEY=A,B"),
        ("vae.model.levels=[5, 5],[8", "should be KEY=A,B"),
    ],
)
def test_a_sweep_refuses_what_is_ambiguous(vary, message):
    with pytest.raises(UserError, match=message):
        variants("smoke", "", "", [], [vary])
