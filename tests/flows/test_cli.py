import subprocess
import sys

import pytest

from tests.support import tessera, tessera_here


def test_help_imports_nothing_slow():
    slow = {"torch", "prefect", "ray", "mlflow", "pydantic", "pyarrow", "numpy", "fsspec"}
    script = f"import sys, flows.cli; print(sorted({slow} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
    assert "generate" in tessera("--help").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "small"], "Add --data SOURCE"),
        (["run", "smoke", "--set", "vae.train.step=1"], "Did you mean vae.train.steps?"),
        (["run", "smoke", "--until", "train"], "The stages are shard, train_vae"),
        (["run", "smoke", "--set", "vae.reuse=nowhere"], "There is no model at"),
        (["run", "smoke", "--set", "storage=/dev/null/x"], "Cannot write to /dev/null/x"),
        (["generate", "models:/nobody@champion", "a cat"], "registry has no models:/nobody"),
        (["generate", "somewhere"], "nothing to draw"),
    ],
)
def test_a_mistake_exits_2_before_anything_starts(arguments, message):
    result = tessera(*arguments, "--json", status=2)
    assert message in result.stderr
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)


@pytest.mark.parametrize("folder", ["missing", ""])
def test_missing_or_empty_data_are_named(services, tmp_path, folder):
    error = tessera_here("run", "smoke", "--data", tmp_path / folder, status=2).stderr
    assert str(tmp_path / folder) in error
    assert "Ray" not in error


def test_a_prefect_server_that_is_down_is_named():
    env = {"PREFECT_API_URL": "http://127.0.0.1:9/api"}
    assert "No Prefect server answers" in tessera("run", "smoke", env=env, status=2).stderr
