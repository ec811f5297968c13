import resource
import subprocess
import sys

import pytest

from tests.support import TESSERA, tessera, tessera_here


@pytest.mark.slow
def test_help_imports_nothing_slow():
    slow = {"torch", "prefect", "ray", "mlflow", "pydantic", "pyarrow", "numpy", "fsspec"}
    script = f"import sys, flows.cli; print(sorted({slow} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
    assert "generate" in tessera("--help").stdout


@pytest.mark.slow
def test_the_flow_leaves_torch_and_ray_to_its_jobs():
    script = "import sys, flows.pipeline; print(sorted({'torch', 'ray'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.slow
def test_a_mistake_in_the_settings_is_found_without_a_slow_import():
    env = {"PYTHONPROFILEIMPORTTIME": 1}
    lines = tessera("run", "small", "--set", "dalle.laro=1", env=env, status=2).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "flows.config" in imported
    assert not imported & {"torch", "prefect", "ray", "mlflow", "pyarrow"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "small"], "Add --data SOURCE"),
        (["run", "smoke", "--set", "vae.train.step=1"], "Did you mean vae.train.steps?"),
        (["run", "smoke", "--until", "train"], "The stages are shard, curate, train_vae"),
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


@pytest.mark.parametrize(
    "arguments",
    [
        ["generate", "somewhere", "a cat", "-n", "1000000000"],
        ["batch", "somewhere", "prompts.txt", "out", "--best-of", "1000000000"],
    ],
)
def test_a_huge_count_is_refused_before_a_model_or_a_server_is_needed(arguments):
    assert "at most 100,000, not 1,000,000,000" in tessera_here(*arguments, status=2).stderr


@pytest.mark.slow
def test_a_config_that_expands_without_bound_is_refused_under_a_cap_on_memory(tmp_path):
    lines = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12)]
    (tmp_path / "run.yaml").write_text("\n".join(["a0: &a0 x", *lines, "name: *a12"]))

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    arguments = [TESSERA, "run", tmp_path / "run.yaml"]
    result = subprocess.run(arguments, preexec_fn=cap, capture_output=True, text=True)
    assert (result.returncode, "aliases that expand" in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize("folder", ["missing", ""])
def test_missing_or_empty_data_are_named(services, tmp_path, folder):
    error = tessera_here("run", "smoke", "--data", tmp_path / folder, status=2).stderr
    assert str(tmp_path / folder) in error
    assert "Ray" not in error


@pytest.mark.slow
def test_a_prefect_server_that_is_down_is_named():
    env = {"PREFECT_API_URL": "http://127.0.0.1:9/api"}
    assert "No Prefect server answers" in tessera("run", "smoke", env=env, status=2).stderr
