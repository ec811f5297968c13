import pytest
import torch

from infra.devices.backends.hosts import Hosts
from infra.storage.manifest import Manifest
from tasks.training.checkpoints import DivergedError, store_tensors
from tasks.training.loop import StoppedError
from tests.training.toy import ToyObjective, after, losses, train


def assert_identical(first, second):
    torch.testing.assert_close(first.weights(), second.weights(), rtol=0, atol=0)


def saved_steps(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob("*/manifest.json"))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"))


def test_it_learns_and_reports(plain):
    assert losses(plain)[-1] < losses(plain)[4] - 0.2  # The same batch, five steps apart.
    assert {"lr", "grad_norm", "held_out_loss", "text_loss"} <= plain.record.curves[-1].keys()


@pytest.mark.parametrize(
    "changes",
    [
        {"microbatch_size": 2},
        {"microbatch_size": 3},
        {"activation_checkpointing": True},
        {"activation_checkpointing": True, "recomputed_share": 0.5},
    ],
)
def test_saving_memory_gives_the_result_of_one_large_batch(plain, tmp_path, changes):
    state = train(tmp_path, **changes)
    assert losses(state) == pytest.approx(losses(plain), abs=1e-5)
    torch.testing.assert_close(state.weights(), plain.weights(), atol=1e-4, rtol=0)
    held_out = [each.record.curves[-1]["held_out_loss"] for each in (state, plain)]
    assert held_out[0] == pytest.approx(held_out[1], abs=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_full(plain, tmp_path, precision):
    state = train(tmp_path, precision=precision)
    assert losses(state) != losses(plain)
    assert losses(state) == pytest.approx(losses(plain), abs=0.03)
    norms = [each.record.curves[0]["grad_norm"] for each in (state, plain)]
    assert norms[0] == pytest.approx(norms[1], rel=0.02)


def test_an_overflow_halves_the_loss_scale(tmp_path):
    state = train(tmp_path, precision="fp16", steps=3, poisoned={0, 1})
    assert state.loss_scale.item() == pytest.approx(2**10, rel=0.01)


def test_a_stopped_run_resumes_to_the_same_bits_however_it_logs(tmp_path):
    unbroken = train(tmp_path / "unbroken", dropout=0.2)
    for count, log_every in [(3, 2), (4, 7)]:
        with pytest.raises(StoppedError):
            train(
                tmp_path, dropout=0.2, should_stop=after(count), log_every=log_every, eval_every=2
            )
    assert saved_steps(tmp_path) == [6, 7]
    assert_identical(train(tmp_path, dropout=0.2), unbroken)


@pytest.mark.parametrize("patience", [None, 1])
def test_a_crash_in_a_preview_loses_nothing(tmp_path, monkeypatch, patience):
    options = {"eval_every": 4, "ema_decay": 0.9, "dropout": 0.1, "patience": patience}
    unbroken = train(tmp_path / "unbroken", **options)
    evaluated = [point["step"] for point in unbroken.record.curves if "held_out_loss" in point]
    on_disk = []

    def crash(*_):
        on_disk.append(saved_steps(tmp_path)[-1:])
        raise RuntimeError("The preview crashed.")

    monkeypatch.setattr(ToyObjective, "preview", crash)
    for _ in evaluated:
        with pytest.raises(RuntimeError, match="preview crashed"):
            train(tmp_path, **options)
    assert on_disk == [[step] for step in evaluated]
    resumed = train(tmp_path, **options)
    assert_identical(resumed, unbroken)
    for name in ("loss", "held_out_loss"):
        ours, theirs = ([p.get(name) for p in each.record.curves] for each in (resumed, unbroken))
        assert ours == theirs


def test_a_damaged_checkpoint_is_passed_over_and_named(plain, tmp_path, caplog):
    with pytest.raises(StoppedError):
        train(tmp_path, checkpoint_every=2, should_stop=after(6))
    (piece,) = tmp_path.glob("step-*6/optimizer-*.safetensors")
    piece.write_bytes(piece.read_bytes()[:-1] + b"?")
    assert_identical(train(tmp_path), plain)
    assert f"{piece} does not match its checksum" in caplog.text


def test_only_the_newest_checkpoints_are_kept(tmp_path):
    (tmp_path / "step-000000001").mkdir()  # A save that was cut short.
    train(tmp_path, checkpoint_every=2, keep_checkpoints=3)
    assert saved_steps(tmp_path) == [6, 8, 10]
    assert len(list(tmp_path.iterdir())) == 3
    assert Manifest.load(str(tmp_path / "step-000000010")).kind == "checkpoint"


def test_checkpoints_are_saved_by_time_too(tmp_path):
    train(tmp_path, steps=3, checkpoint_minutes=1e-9, keep_checkpoints=9)
    assert saved_steps(tmp_path) == [1, 2, 3]


def test_a_length_in_epochs_or_hours(tmp_path):
    assert train(tmp_path / "a", steps=None, epochs=1.5).record.step == 8
    assert train(tmp_path / "b", steps=None, hours=1e-9).record.step == 1


def test_a_step_that_is_not_finite_is_skipped_and_counted(tmp_path):
    options = {"decay": "constant", "warmup_steps": 0, "log_every": 4}
    skipped = train(tmp_path / "a", steps=6, poisoned={4, 5}, **options)
    assert skipped.record.num_skipped == 2
    shorter = train(tmp_path / "b", steps=4, **options)
    assert_identical(skipped, shorter)
    torch.testing.assert_close(skipped.optimizer.state, shorter.optimizer.state, rtol=0, atol=0)


def test_too_many_such_steps_stop_the_run(tmp_path):
    with pytest.raises(DivergedError, match="by step 7, 3 recent steps"):
        train(tmp_path, poisoned={2, 4, 6}, max_skipped_steps=2, checkpoint_every=4, log_every=50)
    assert saved_steps(tmp_path) == [4]


def test_weights_that_are_not_finite_are_never_stored(tmp_path):
    with pytest.raises(DivergedError, match="w is not finite"):
        tensors = {"w": ((1,), [((0,), torch.tensor([torch.nan]))])}
        store_tensors(str(tmp_path), "vae", tensors, Hosts())
    assert not list(tmp_path.iterdir())
