import pytest

from flows.config import RunConfig, load_config, recipes
from infra.errors import UserError


def smoke(*overrides):
    return load_config("smoke", overrides=overrides)


@pytest.mark.parametrize("recipe", recipes())
def test_every_recipe_is_valid_and_named_after_itself(recipe):
    assert load_config(recipe).name == recipe


def test_a_file_builds_on_a_recipe_and_arguments_on_the_file(tmp_path):
    file = tmp_path / "my birds.yaml"
    file.write_text("recipe: smoke\nevaluate:\ndalle:\n  train: {lr: 1e-2}\n", "utf-16")
    run = load_config(str(file), data="birds/", overrides=["dalle.model.width=128"])
    assert (run.name, run.data.source, run.data.image_size) == ("my-birds", "birds/", 32)
    assert (run.dalle.train.lr, run.dalle.train.steps) == (0.01, smoke().dalle.train.steps)
    assert (run.dalle.model.width, run.dalle.model.num_layers) == (128, 2)


def test_values_are_read_as_their_setting_needs():
    run = smoke(
        "name=2024",
        "data.caption_template={colour}: {title}",
        "data.source=[a.tar, b.tar]",
        "vae.model.stages=[[1, 8]]",
        "vae.train.clip_norm=null",
        "evaluate.prompts=a cat",
    )
    assert (run.name, run.data.caption_template) == ("2024", "{colour}: {title}")
    assert (run.data.source, run.evaluate.prompts) == (("a.tar", "b.tar"), ("a cat",))
    assert (run.vae.model.stages, run.vae.train.clip_norm) == (((1, 8),), None)


def test_a_new_length_replaces_the_recipes():
    train = smoke("dalle.train.hours=2", "dalle.train.epochs=9").dalle.train
    assert (train.steps, train.epochs, train.hours) == (None, 9, 2)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dalle.train.setps=1", "no setting dalle.train.setps. Did you mean dalle.train.steps?"),
        ("dale.train.lr=1", "Did you mean dalle.train.lr?"),
        ("image_size=64", "Did you mean data.image_size?"),
        ("dalle.train.lr=fast", "dalle.train.lr cannot be 'fast'"),
        ("dalle.train.lr=.nan", "dalle.train.lr cannot be '.nan'"),
        pytest.param("seed=" + "9" * 5000, "It takes a whole number", id="5,000 digits"),
        ("vae.train.batch_size=0", "vae.train.batch_size cannot be 0"),
        ("vae.model.quantizer=vq", "'fsq' or 'gumbel'"),
        ("dalle.model.num_heads=5", "dalle.model: width 64 does not split into 5 heads"),
        ("data.image_size=30", "Use a multiple of 8, such as 32"),
        ("evaluate.samples_per_prompt=1000000000", "less than or equal to 100000"),
        ("name=a/b", "should be letters, digits"),
        ("seed", "should be KEY=VALUE"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(override, message):
    with pytest.raises(UserError) as caught:
        smoke(override)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [("a: [", "not valid YAML"), ("", "should hold settings"), ("recipe: x", "the recipes are")],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    (tmp_path / "run.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        load_config(str(tmp_path / "run.yaml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "run.yaml").write_text("evaluate: {prompts: [une crème brûlée]}", encoding)
    assert load_config(str(tmp_path / "run.yaml")).evaluate.prompts == ("une crème brûlée",)


def repeated(template, levels):
    """YAML in which each level is `template`, with `*` for an alias of the level before."""
    items = [f"&a{n + 1} {template.replace('*', f'*a{n}')}" for n in range(levels)]
    return f"[&a0 {{k: v}}, {', '.join(items)}]"


UNBOUNDED = {
    "aliases": (repeated("[*, *, *, *, *, *, *, *, *]", 6), "aliases that expand"),
    "merges": (repeated("{<<: [*, *, *, *, *, *, *, *, *]}", 6), "aliases that expand"),
    "long text": (f"[&a {'x' * 20_000}, {'*a, ' * 9}]", "aliases that expand"),
    "a cycle": ("&a {data: *a}", "aliases that expand"),
    "lists": ("[" * 5000 + "]" * 5000, "nested more than 32"),
    "mappings": ("{a: " * 5000 + "}" * 5000, "nested more than 32"),
    "a chain of aliases": (repeated("[*]", 5000), "nested more than 32"),
}


@pytest.mark.parametrize("case", UNBOUNDED)
def test_unbounded_yaml_is_refused_in_a_file_and_in_an_override(tmp_path, case):
    text, message = UNBOUNDED[case]
    (tmp_path / "run.yaml").write_text(f"seed: {text}")
    with pytest.raises(UserError, match=f"run.yaml .*{message}"):
        load_config(str(tmp_path / "run.yaml"))
    with pytest.raises(UserError, match=f"The value of seed .*{message}"):
        smoke(f"seed={text}")


def test_a_key_or_a_dalle_mtf_config_that_nests_too_deep_is_refused(tmp_path):
    with pytest.raises(UserError, match="nested more than 32"):
        smoke("a." * 5000 + "a=1")
    (tmp_path / "run.json").write_text(f'{{"model_type": "vae", "lr": {"[" * 5000}{"]" * 5000}}}')
    with pytest.raises(UserError, match="nested more than 32"):
        load_config(str(tmp_path / "run.json"))


def test_a_banner_of_hashes_does_not_hang_the_search_for_a_dalle_mtf_config(tmp_path):
    (tmp_path / "run.yaml").write_text(f'{"#" * 80}\n# Once a "model_type" file.\nseed: 3')
    assert load_config(str(tmp_path / "run.yaml")).seed == 3


def test_a_dataset_given_as_the_config_is_not_read_whole(tmp_path):
    with (tmp_path / "images.tar").open("wb") as file:
        file.truncate(2**23)
    with pytest.raises(UserError, match="too large for a config file"):
        load_config(str(tmp_path / "images.tar"))


def test_a_misspelt_recipe_suggests_the_nearest():
    with pytest.raises(UserError, match="Did you mean small"):
        load_config("smal")


def test_every_setting_has_a_description():
    schema = RunConfig.model_json_schema()
    groups = [schema, *schema["$defs"].values()]
    assert not [k for g in groups for k, v in g["properties"].items() if not v.get("description")]
