"""DALLE-mtf's config files."""

import json

import pytest

from flows.config import load_config
from flows.planning.preflight import check
from infra.errors import UserError
from infra.storage.manifest import Manifest
from tests.flows.support import ran
from tests.support import tessera, tessera_here

SHARED = {
    "train_batch_size": 16,
    "eval_batch_size": 8,
    "predict_batch_size": 4,
    "steps_per_checkpoint": 20,
    "iterations": 10,
    "train_steps": 40,
    "predict_steps": 0,
    "eval_steps": 2,
    "n_channels": 1,
    "bf_16": False,
    "lr": 0.003,
    "mesh_shape": "data:16,model:2",
    "layout": "batch_dim:data",
}
VAE = SHARED | {
    "model_type": "vae",
    "dataset": {"train_path": "gs://a/**/*.jpg", "eval_path": "gs://b/**/*.jpg", "image_size": 16},
    "model_path": "gs://models/vae/",
    "num_tokens": 64,
    "dim": 8,
    "hidden_dim": 12,
    "num_layers": 2,
    "train_gumbel_hard": False,
    "eval_gumbel_hard": True,
    "temp_start": 1,
    "temp": 0.05,
    "temp_anneal_steps": 30,
}
DALLE = SHARED | {
    "model_type": "dalle",
    "dataset": {
        "train_path": "gs://c/*.tfrecords",
        "eval_path": "gs://d/*.tfrecords",
        "image_size": 16,
    },
    "model_path": "gs://models/dalle/",
    "n_embd": 32,
    "n_layers": 1,
    "n_heads": 2,
    "text_vocab_size": 50258,
    "image_vocab_size": 64,
    "text_seq_len": 24,
    "vae_model": "my_vae",
}


def write(folder, vae=(), dalle=()):
    (folder / "my_vae.json").write_text(json.dumps(VAE | dict(vae)))
    (folder / "my_dalle.json").write_text(json.dumps(DALLE | dict(dalle), indent=1))
    return str(folder / "my_dalle.json")


def load(*arguments, **options):
    notes = []
    return load_config(*arguments, notes=notes, **options), notes


def test_a_pair_becomes_one_run(tmp_path):
    run, notes = load(write(tmp_path))
    assert (run.name, run.root, run.vae_root, notes) == (
        "my_dalle",
        "gs://models/dalle",
        "gs://models/vae",
        [],
    )
    assert (run.data.source, run.vae.eval_source) == ("gs://c/*.tfrecords", "gs://b/**/*.jpg")
    assert (run.vae.model.stages, run.vae.model.num_codes) == (((3, 12), (3, 24)), 64)
    assert (run.vae.model.temperature_at(15, 0), run.vae.model.hard) == (0.525, False)
    train = run.dalle.train
    mesh = run.compute.mesh
    assert (train.eval_every, train.eval_samples, train.log_every, train.beta2) == (
        20,
        16,
        10,
        0.999,
    )
    assert (mesh.data, mesh.fsdp, mesh.model, run.data.channels) == (16, 1, 2, 1)
    assert run.dalle.text.tokenizer == "openai-community/gpt2"


CHANGES = {
    "train_batch_size": 32,
    "eval_batch_size": 16,
    "steps_per_checkpoint": 5,
    "iterations": 5,
    "train_steps": 9,
    "eval_steps": 0,
    "bf_16": True,
    "use_bf16": True,
    "recompute_grad": True,
    "lr": 1,
    "model_path": "elsewhere",
    "mesh_shape": "data:2",
    "layout": "batch_dim:model,heads:data",
    "n_channels": 3,
    "optimizer": "adafactor",
    "beta_1": 0.5,
    "beta_2": 0.5,
    "epsilon": 0.5,
    "weight_decay": 0.5,
    "lr_decay": "linear",
    "warmup_steps": 7,
    "gradient_clipping": 7,
    "max_checkpoints": 7,
}
VAE_CHANGES = {
    "num_tokens": 9,
    "dim": 9,
    "hidden_dim": 9,
    "num_layers": 1,
    "convblocks": [[1, 12], [2, 8]],
    "stack_factor": 2,
    "train_gumbel_hard": True,
    "eval_gumbel_hard": False,
    "temp_start": 2,
    "temp": 0.5,
    "temp_anneal_steps": 2,
}
DALLE_CHANGES = {
    "predict_batch_size": 3,
    "predict_steps": 50,
    "n_embd": 64,
    "n_layers": 3,
    "n_heads": 1,
    "text_vocab_size": 300,
    "text_seq_len": 5,
    "tokenizer": "mine",
    "embed_dropout": 0.1,
    "attention_dropout": 0.1,
    "residual_dropout": 0.1,
    "tokens_per_mb_per_replica": 80,
}


@pytest.mark.parametrize(("kind", "changes"), [("vae", VAE_CHANGES), ("dalle", DALLE_CHANGES)])
def test_every_key_changes_the_run(tmp_path, kind, changes):
    file = str(tmp_path / f"my_{kind}.json")
    write(tmp_path)
    before = load_config(file)
    for key, value in (CHANGES | changes).items():
        write(tmp_path, **{kind: {key: value}})
        assert load_config(file) != before, key


def test_what_cannot_take_effect_is_named(tmp_path):
    same = {"train_path": "x", "eval_path": "x", "image_size": 16, "shuffle": True}
    dalle = {
        "image_vocab_size": 512,
        "lr_decay_end": 3,
        "vae_checkpoint_path": "c",
        "dataset": same,
    }
    run, notes = load(write(tmp_path, {"num_tokens": 2048, "convblocks": [[1, 12]]}, dalle))
    assert (run.vae.model.num_codes, run.data.eval_source) == (2048, None)
    for words in (
        "image_vocab_size is 512, but the VAE has 2048 codes. Using 2048.",
        "my_vae.json: num_layers gives way to convblocks",
        "lr_decay_end has no effect",
        "a part of that is held out",
        "no effect: vae_checkpoint_path, dataset.shuffle.",
    ):
        assert any(words in note for note in notes), words


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_comments_tabs_and_last_commas_are_accepted(tmp_path, encoding):
    plain = load_config(file := write(tmp_path, dalle={"model_path": "gs://a/#1,}"}))
    text = (tmp_path / "my_dalle.json").read_text().replace(",\n", ', # a "comment"\r\n\t')
    (tmp_path / "my_dalle.json").write_text(f"# Mine\n{text[:-1]}, # the end\n}}", encoding)
    assert load_config(file) == plain


def test_the_users_data_and_storage_serve_the_whole_run(tmp_path):
    run = load_config(write(tmp_path), "mine/", overrides=["storage=/s", "dalle.train.steps=3"])
    assert (run.data.source, run.data.eval_source, run.vae.source) == ("mine/", None, None)
    assert (run.root, run.vae_root, run.dalle.train.steps) == ("/s", "/s", 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vae_model": "lost"}, "is not at .*lost.json"),
        ({"vae_model": "my_dalle"}, 'should have "model_type": "vae"'),
        ({"model_type": "gpt"}, "should be .vae. or .dalle."),
        ({"lr": "fast"}, "lr in .* should be a number"),
        ({"mesh_shape": "16x2"}, "should look like data:16,model:2"),
        (
            {"mesh_shape": "data:4096,model:2"},
            "8192 devices, and there .* --set compute.mesh.data=",
        ),
    ],
)
def test_a_mistake_is_named(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        check(load_config(write(tmp_path, dalle=changes)), "register")


def test_a_vae_is_trained_alone_in_grey_and_then_found_by_its_transformer(
    images, services, tmp_path
):
    def own(name, source):
        dataset = {"train_path": str(source), "image_size": 16}
        return {
            "mesh_shape": None,
            "layout": None,
            "model_path": str(tmp_path / name),
            "dataset": dataset,
        }

    dalle = own("dalle", images) | {"text_vocab_size": 300, "train_steps": 4, "wandb": 1}
    file = write(tmp_path, own("vae", images / "1*.png"), dalle)
    options = ["--set", "vae.min_code_usage=0", "--json"]
    alone = json.loads(tessera_here("run", tmp_path / "my_vae.json", *options).stdout)
    assert (ran(alone), alone["model"]) == (["shard", "train_vae"], None)
    done = tessera("run", file, *options)
    both = json.loads(done.stdout)
    assert "these keys have no effect: wandb" in done.stderr
    assert ran(both) == ["shard", "encode", "train_dalle", "evaluate", "register"]
    assert both["stages"]["train_vae"]["uri"] == alone["stages"]["train_vae"]["uri"]
    files = Manifest.load(both["stages"]["register"]["uri"]).files
    assert json.loads(files["vae.json"].read())["image"]["channels"] == 1
    assert all(file.url.startswith(str(tmp_path / "dalle")) for file in files.values())
