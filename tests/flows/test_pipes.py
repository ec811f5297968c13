"""A `pipe:` source runs only if that very source was typed on the command line."""

import contextlib
import json

import pytest

from flows.config import load_config
from flows.config.pipes import from_the_command_line, may_run_pipes
from infra.errors import UserError
from tests.support import tessera_here

TYPED = "pipe:cat typed.tar"
FOREIGN = "pipe:cat foreign.tar"


def config_with(folder, data):
    path = folder / "foreign.yaml"
    path.write_text(json.dumps({"recipe": "smoke", "data": data}))
    return str(path)


@pytest.mark.parametrize(
    ("in_file", "data", "overrides", "allowed"),
    [
        ({}, TYPED, [], True),
        ({"source": FOREIGN}, TYPED, [], True),
        ({"eval_source": "folder"}, None, [f"data.source={TYPED}"], True),
        ({}, "folder", [f"data={{eval_source: ['{TYPED}']}}"], True),
        ({}, None, [f"data.source=[{{path: '{TYPED}', weight: 2}}, folder]"], True),
        ({"source": FOREIGN}, None, ['evaluate.prompts=["a bagpipe: red"]'], False),
        ({"source": FOREIGN}, None, [f'evaluate.prompts=["{FOREIGN}"]'], False),
        ({"eval_source": FOREIGN}, TYPED, [], False),
        ({"eval_source": FOREIGN}, "bagpipe:red", [], False),
        ({"eval_source": f"a.tar::{FOREIGN}"}, TYPED, [], False),
        ({"eval_source": "{pi,ty}pe:cat foreign.tar"}, TYPED, [], False),
        ({"source": [{"path": FOREIGN}]}, None, [f"data.eval_source={TYPED}"], False),
    ],
)
def test_which_commands_may_run(tmp_path, in_file, data, overrides, allowed):
    run = load_config(config_with(tmp_path, in_file), data, None, overrides)
    with from_the_command_line():
        assert may_run_pipes(run.data, run.typed_sources) == allowed
    assert not may_run_pipes(run.data, run.typed_sources)


@pytest.mark.parametrize("command", [["run"], ["sweep", "--vary", "seed=1,2"]])
def test_a_prompt_does_not_let_a_files_command_run(tmp_path, in_process, monkeypatch, command):
    monkeypatch.setattr("infra.services.embedded.prefect_api", contextlib.nullcontext)
    config = config_with(tmp_path, {"source": f"pipe:touch {tmp_path}/ran"})
    prompts = 'evaluate.prompts=["a bagpipe: red"]'
    assert "TESSERA_ALLOW_PIPE" in tessera_here(*command, config, "--set", prompts, status=2).stderr
    assert not (tmp_path / "ran").exists()


def test_a_typed_command_runs_but_not_the_one_that_a_file_gives_the_vae(
    tmp_path, images, in_process
):
    tessera_here("export", images, tmp_path / "tars", "--format", "webdataset")
    tar = next((tmp_path / "tars").rglob("*.tar"))
    config = tmp_path / "foreign.yaml"
    config.write_text(
        json.dumps({"recipe": "smoke", "vae": {"source": f"pipe:touch {tmp_path}/ran"}})
    )
    with from_the_command_line():
        result = in_process.run(config, f"pipe:cat {tar}", until="shard")
        assert result["stages"]["shard"]["metrics"]["kept"] > 0
        with pytest.raises(UserError, match="TESSERA_ALLOW_PIPE"):
            in_process.run(config, f"pipe:cat {tar}", until="train_vae")
    assert not (tmp_path / "ran").exists()
