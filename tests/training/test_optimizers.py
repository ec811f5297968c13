import torch

from infra.devices.backends import Backend
from tasks.training.config import TrainConfig
from tasks.training.optimizers import Adafactor, Muon
from tasks.training.state import TrainState
from tasks.training.step import TrainStep
from tests.models.tiny import randomised, transformer
from tests.training.toy import ToyObjective


def test_the_fused_step_equals_plain_clipping_and_adamw():
    config = TrainConfig(batch_size=8, clip_norm=0.3, weight_decay=0.2)
    backend = Backend.on("cpu")
    state = TrainState.allocate(transformer(), config, backend)
    model = transformer()
    randomised(state.model)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.2},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, 0.01, (0.9, 0.95), foreach=False)
    for step in range(5):
        inputs = ToyObjective(config, backend).batch(step, range(8), 0)
        TrainStep(state, config, backend, seed=0)([inputs], 0.01)
        model(*inputs)["loss"].mean().backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3) > 0.3
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(state.weights(), dict(model.named_parameters()), atol=5e-5, rtol=0)


def test_muon_equals_torchs_and_a_skipped_step_changes_nothing():
    config = TrainConfig(weight_decay=0.2)
    model = transformer()
    parameters = dict(model.named_parameters())
    copies = {n: p.detach().clone() for n, p in parameters.items() if "layers" in n and p.ndim == 2}
    before = {name: copy.clone() for name, copy in copies.items()}
    ours = Muon(model, config, Backend.on("cpu"))
    theirs = torch.optim.Muon(copies.values(), 0.01, 0.2, adjust_lr_fn="match_rms_adamw")
    generator = torch.Generator().manual_seed(0)
    for skip in (0.0, 1.0, 0.0, 0.0):
        for name, parameter in parameters.items():
            gradient = torch.randn(parameter.shape, generator=generator)
            parameter.grad = gradient * (torch.nan if skip else 2)
            if name in copies:
                copies[name].grad = gradient
        ours.step(0.01, torch.tensor(torch.nan if skip else 2.0), torch.tensor(skip))
        if not skip:
            theirs.step()
    for name, copy in copies.items():  # torch iterates in bfloat16.
        assert (parameters[name] - copy).norm() < 0.03 * (before[name] - copy).norm()


def test_adafactor_equals_torchs_keeps_little_and_can_skip():
    parameters = dict((model := transformer()).named_parameters())
    copies = {name: parameter.detach().clone() for name, parameter in parameters.items()}
    ours = Adafactor(model, TrainConfig(weight_decay=0), Backend.on("cpu"))
    theirs = torch.optim.Adafactor(copies.values(), 0.01)
    generator = torch.Generator().manual_seed(0)
    for skip in (0.0, 1.0, 0.0, 0.0):
        for name, parameter in parameters.items():
            copies[name].grad = torch.randn(parameter.shape, generator=generator)
            parameter.grad = copies[name].grad * (torch.nan if skip else 2)
        ours.step(0.01, torch.tensor(torch.nan if skip else 2.0), torch.tensor(skip))
        if not skip:
            theirs.step()
    torch.testing.assert_close(parameters, copies, atol=1e-6, rtol=0)
    sizes = [sum(each.numel() for each in group.values()) for group in (ours.state, parameters)]
    assert sizes[0] < 0.06 * sizes[1]
