"""Which weights training keeps: their moving average, and those with the lowest held-out loss."""

import pytest
import torch

from infra.storage.manifest import Manifest
from models.io.weights import StoredTensors, named_tensors
from tasks.artifacts.bundles import locator
from tasks.artifacts.keys import keyed
from tasks.training.config import TrainConfig
from tasks.training.loop import StoppedError
from tests.training.test_loop import assert_identical, saved_steps
from tests.training.toy import after, losses, train

# The toy has five batches, so it soon learns them by heart.
OVERFITS = {"steps": 60, "eval_every": 2, "lr": 3e-3, "decay": "constant", "warmup_steps": 0}


def stored(folder, step, like):
    files = Manifest.load(str(folder / f"step-{step:09}")).files
    tensors = StoredTensors("transformer", locator(files))
    return {name: tensors.read(name, each.shape) for name, each in like.weights().items()}


def held_out(state):
    return {p["step"]: p["held_out_loss"] for p in state.record.curves if "held_out_loss" in p}


def test_the_average_is_what_is_evaluated_stored_and_kept(tmp_path):
    plain = train(tmp_path / "plain", checkpoint_every=1, keep_checkpoints=10)
    state = train(tmp_path, ema_decay=0.4, eval_every=3)
    assert losses(state) == losses(plain)  # Training does not notice.
    wanted = stored(tmp_path / "plain", 1, plain)
    for step in range(2, 11):
        decay = min(0.4, (step - 1) / (step + 8))
        now = stored(tmp_path / "plain", step, plain)
        wanted = {name: decay * each + (1 - decay) * now[name] for name, each in wanted.items()}
    torch.testing.assert_close(named_tensors(state.model), wanted)
    torch.testing.assert_close(stored(tmp_path, 10, state), wanted)
    assert held_out(state)[10] != held_out(plain)[10]


@pytest.mark.parametrize("ema_decay", [None, 0.9])
def test_it_stops_when_held_out_loss_turns_upward_and_keeps_the_best(tmp_path, ema_decay):
    options = OVERFITS | {"ema_decay": ema_decay}
    state = train(tmp_path, patience=3, checkpoint_every=1, **options)
    best = state.best_step
    curve = held_out(state)
    assert curve[best] == min(curve.values())
    assert state.record.step == best + 3 * 2 < 60
    assert saved_steps(tmp_path) == [best, best + 5, best + 6]
    shorter = train(tmp_path / "shorter", **options | {"steps": best})
    torch.testing.assert_close(named_tensors(state.model), shorter.weights(), rtol=0, atol=0)
    assert_identical(state, shorter)


def test_both_resume_to_the_same_bits_even_after_the_end(tmp_path):
    options = OVERFITS | {"patience": 2, "ema_decay": 0.9, "dropout": 0.1}
    unbroken = train(tmp_path / "unbroken", **options)
    with pytest.raises(StoppedError):
        train(tmp_path, should_stop=after(unbroken.best_step + 1), **options)
    for _ in range(2):
        resumed = train(tmp_path, **options)
        assert_identical(resumed, unbroken)
        assert held_out(resumed) == held_out(unbroken)


def test_a_damaged_best_checkpoint_is_named_and_the_next_best_kept(tmp_path, caplog):
    first = train(tmp_path, patience=2, **OVERFITS)
    (piece,) = tmp_path.glob(f"step-{first.best_step:09}/transformer-*.safetensors")
    piece.write_bytes(piece.read_bytes()[:-1] + b"?")
    again = train(tmp_path, patience=2, **OVERFITS)
    assert f"{piece} does not match its checksum" in caplog.text
    others = set(saved_steps(tmp_path)) - {first.best_step}
    assert again.best_step == min(others, key=held_out(first).get)


@pytest.mark.parametrize("setting", ["eval_every", "eval_samples"])
def test_how_it_evaluates_is_in_the_key_only_when_that_chooses_the_weights(setting):
    assert keyed(TrainConfig(**{setting: 7})) == keyed(TrainConfig())
    assert keyed(TrainConfig(patience=2, **{setting: 7})) != keyed(TrainConfig(patience=2))
