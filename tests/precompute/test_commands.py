"""Both commands as a user runs them, on Prefect, Ray and MLflow, beside a `models.py`."""

import signal

import pytest

from infra import tracking
from tasks.data import prior_loaders
from tasks.precompute.config import LatentsConfig
from tasks.precompute.latents import LatentsPlan, write_latents
from tests.precompute.support import snapshot, write_images, write_mds
from tests.support import tessera, tessera_json


@pytest.fixture
def project(tmp_path, services):
    (tmp_path / "models.py").write_text("raise SystemExit('the wrong models')")
    return tmp_path


def only_run(experiment):
    client = tracking.client()
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    assert run.info.status == "FINISHED"
    return run.data


def test_latents_killed_in_the_fourth_of_five_shards_ends_with_the_same_bytes(
    project, clip, without_ray
):
    write_mds(project / "in/a", [f"image {n}" for n in range(10)])
    command = ["latents", "in", "out", "--clip", clip, "--subdir", "a", "--shard-size", 2]
    command += ["--workers", 1]
    fault = {"TESSERA_TEST_FAULT": r"SIGKILL /shard\.00003\.mds"}
    tessera(*command, cwd=project, env=fault, status=-signal.SIGKILL)
    assert not list(project.glob("out/**/index.json"))
    result = tessera_json(*command, cwd=project)
    assert (result["status"], result["uri"]) == ("ran", str(project / "out"))
    assert (result["metrics"]["shards"], result["metrics"]["computed_shards"]) == (5, 2)

    plan = LatentsPlan.of(LatentsConfig(clip=clip, subdirs=("a",), shard_size=2, workers=1))
    write_latents(str(project / "in"), str(project / "whole"), plan)
    assert snapshot(project / "out") == snapshot(project / "whole")
    run = only_run("latents")
    assert run.metrics["latents/kept"] == 10
    assert run.params["output.encoders.clip.revision"] == plan.models["clip"].revision


def test_embed_feeds_the_prior_loader_and_names_its_rejects(project, clip):
    write_images(project / "in", list("abcd"))
    (project / "in/2.png").write_bytes(b"oops")
    result = tessera("embed", "in", "out", "--model", clip, "--max-reject-rate", 0.3, cwd=project)
    assert result.stdout == f"Output: {project / 'out'}\n"
    assert f"1 rejected: see {project}/out/.tessera/rejects.jsonl" in result.stderr
    everything = {"batch_size": 9, "train_fraction": 1, "eval_fraction": 0}
    loaders = prior_loaders(
        project / "out/img_emb", metadata=project / "out/metadata", **everything
    )
    ((images, captions),) = loaders.train
    assert (images.shape, captions) == ((3, 16), ["a", "b", "d"])
    assert only_run("embed").metrics["embeddings/rejected"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["latents", "--precision", "float16"], "float32 or bfloat16"),
        (["embed", "--background", "white"], "as in 255,255,255"),
    ],
)
def test_a_bad_option_exits_2(tmp_path, arguments, message):
    assert message in tessera(*arguments, "in", "out", cwd=tmp_path, status=2).stderr
