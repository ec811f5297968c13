"""What the tests do on a mesh. `python -m tests.devices.scenes DEVICE FOLDER` does it on one host.

It reads a JSON list of [scene, mesh, options] from the folder, and leaves a result for each.
"""

import collections
import contextlib
import functools
import json
import os
import sys
import tempfile
import zlib
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from infra.devices.backends import create_backend, fsdp
from infra.devices.compute import ComputeConfig
from infra.devices.mesh import MeshConfig
from models.autoencoders.perceptual import PerceptualTokenizer
from models.config import LossConfig, SamplingConfig
from models.examples import STATES, Example, Text
from models.generators import family_named
from models.interfaces import Runtime, Start
from models.io import lora
from models.io.loading import create_autoencoder, create_generator, trainable_generator
from models.io.quantizing import Quantizing, quantize
from models.io.weights import Weights
from tasks.training import optimizers
from tasks.training.config import TrainConfig
from tasks.training.loop import StoppedError
from tasks.training.state import TrainState, initialise
from tasks.training.step import TrainStep, microbatches
from tests.devices import pallas, programs
from tests.models.tiny import CONDITIONED, autoencoder, examples, spec, transformer
from tests.training import toy


def held_bytes(tensors, backend):
    """On this host's first device, by asking torch and not the backend."""
    total = 0
    for tensor in tensors:
        if backend.fixed_shapes:
            from torch_xla.distributed.spmd import XLAShardedTensor

            with contextlib.suppress(RuntimeError):  # Never split, so it has no shards.
                tensor = XLAShardedTensor(tensor).local_shards[0].data
        elif hasattr(tensor, "to_local"):
            tensor = tensor.to_local()
        total += tensor.numel() * tensor.element_size()
    return total


def compilations():
    from torch_xla.debug import metrics

    return metrics.metric_data("CompileTime")[0]


def runtime(backend):
    return Runtime(6 if backend.fixed_shapes else None, backend.end_step, backend.fetch)


def draw(model, backend, lengths=(2, 5, 0, 3), seed=0):
    sampler = model.sampler(runtime(backend))
    draws = [(seed, index) for index in range(len(lengths))]
    return sampler.images(examples(lengths), draws, SamplingConfig(top_k=20, top_p=0.9)).tolist()


def train(folder, backend, stop_after=None, sample=False, **options):
    """Only the last host is asked to stop."""
    asked = stop_after and backend.hosts.index == backend.hosts.count - 1
    try:
        stop = toy.after(stop_after) if asked else lambda: False
        state = toy.train(folder, backend=backend, should_stop=stop, **options)
    except StoppedError as error:
        return {"stopped": str(error)}
    return {
        "losses": toy.losses(state),
        "held_out": state.record.curves[-1]["held_out_loss"],
        "skipped": state.record.num_skipped,
        "weights": held_bytes(state.weights().values(), backend),
        "optimizer": held_bytes(state.other_tensors().values(), backend),
        "rows": list(backend.own_rows(range(8))),
        "codes": draw(state.model, backend) if sample else None,
    }


def others(folder, backend):
    """The rest: conditions, FSQ digits, split codes, captions, scores and a Gumbel VAE."""
    fsq = autoencoder(levels=(5, 6))
    describe = functools.partial(spec, fsq, tasks=CONDITIONED, num_layers=1)
    model = create_generator(describe(sandwich_norm=True, z_loss=0.1))
    halves = create_generator(describe(split_codes=True, caption_modulation=True))
    vae = create_autoencoder(
        autoencoder((2, 2), stack_factor=2, num_codes=8, code_dim=4, kl_weight=0.1)
    )
    rng = np.random.default_rng(0)
    condition = rng.integers(-99, 99, (6, 6, 4)).astype(np.int8)
    batch = [
        replace(each, condition=condition) for each in examples([0, 0, 3, 2], "edges_to_image")
    ]
    pixels = torch.from_numpy(rng.integers(256, size=(4, 8, 8, 3), dtype=np.uint8))
    rows = list(backend.own_rows(range(4)))
    (sequences,) = model.inputs([batch[row] for row in rows], runtime(backend).text_length)
    inputs = {model: (sequences,), halves: (sequences,), vae: (pixels[rows], torch.tensor(1.0))}
    found = {}
    for each, arguments in inputs.items():
        config = TrainConfig(batch_size=4, activation_checkpointing=each is halves)
        state = TrainState.allocate(each, config, backend)
        initialise(each, 0, backend)
        each.eval()  # Without the Gumbel noise, which differs from device to device.
        step = TrainStep(state, config, backend, seed=0)([backend.put(arguments)], 0.0)
        found.setdefault("losses", []).append(step["loss"].cpu().item())
        found.setdefault("norms", []).append(step["grad_norm"].cpu().item())
    sampler = model.sampler(runtime(backend))
    draws = [(0, 0), (0, 1)]
    codes = sampler.images(batch[2:], draws, SamplingConfig()).numpy()
    split_codes = halves.sampler(runtime(backend)).images(batch[2:], draws, SamplingConfig())
    with torch.no_grad():
        copies = backend.collect(vae.decode(vae.encode(backend.put(pixels[rows]))))
    return found | {
        "codes": codes.tolist() + split_codes.tolist(),
        "texts": sampler.texts(codes, draws, SamplingConfig(), 4),
        "scores": sampler.scores(codes, [Text([1, 2]), Text([3])]),
        "copies": copies.flatten().tolist(),
    }


def flow(folder, backend):
    """Three steps of a flow model with a condition and dropout, then drawing and inpainting."""
    fsq = autoencoder((4, 6), levels=(5, 6))
    rates = {"embed_dropout": 0.1, "residual_dropout": 0.1}
    model = create_generator(
        spec(fsq, "flow", CONDITIONED, num_layers=1, stages=((1, 8),), **rates)
    )
    config = TrainConfig(batch_size=4, optimizer="muon", activation_checkpointing=True)
    state = TrainState.allocate(model, config, backend)
    rng = np.random.default_rng(0)
    initialise(model, 0, backend)
    condition = rng.integers(-99, 99, (8, 12, 4)).astype(np.int8)
    batch = [
        replace(each, condition=condition, noise_key=(row,))
        for row, each in enumerate(examples([0, 5, 3, 2], "edges_to_image", grid=(4, 6)))
    ]
    length = 6 if backend.fixed_shapes else None
    step = TrainStep(state, config, backend, seed=0)
    inputs = model.inputs([batch[row] for row in backend.own_rows(range(4))], length)
    losses = [step([backend.put(inputs)], 0.02)["loss"].cpu().item() for _ in range(3)]
    sampler = model.eval().sampler(runtime(backend))
    draws = [(0, 0), (0, 1)]
    counts = []
    codes = sampler.images(batch[2:], draws, SamplingConfig(steps=3))
    for strength, steps in [(0.5, 3), (0.9, 5)]:
        sampling = SamplingConfig(steps=steps)
        codes = sampler.images(batch[:2], draws, sampling, Start(codes, codes < 12, strength))
        counts.append(compilations() if backend.fixed_shapes else 0)
    return {"losses": losses, "codes": codes.tolist(), "recompiled": counts[1] - counts[0]}


def buckets(folder, backend):
    """Both families, on a portrait and a landscape bucket in turn, the second with less weight."""
    shapes = ((4, 12), (12, 6))  # The flow model has to pad the second.
    fsq = autoencoder((4, 4), levels=(5, 6))
    found = {"losses": [], "codes": [], "compiled": []}
    for kind, settings in {"transformer": {}, "flow": {"stages": ((1, 8),)}}.items():
        model = create_generator(replace(spec(fsq, kind, num_layers=1, **settings), buckets=shapes))
        config = TrainConfig(batch_size=4)
        state = TrainState.allocate(model, config, backend)
        initialise(model, 0, backend)
        backend.end_step()
        step = TrainStep(state, config, backend, seed=0)
        for number in range(5):
            grid = model.spec.grids[number % 2]
            batch = examples([number, 5, 3, 2], seed=number, grid=grid)
            batch = [replace(batch[row], noise_key=(row,)) for row in backend.own_rows(range(4))]
            inputs = backend.put(model.inputs(batch, runtime(backend).text_length))
            before = compilations() if backend.fixed_shapes else 0
            results = step([inputs], 0.02, weight=1 / (1 + number % 2))
            found["compiled"].append(compilations() - before if backend.fixed_shapes else 0)
            found["losses"].append(results["loss"].cpu().item())
        sampler = model.eval().sampler(runtime(backend))
        prompts = [Example("text_to_image", Text([1]), grid=model.spec.grids[0])] * 2
        drawn = sampler.images(prompts, [(0, 0), (0, 1)], SamplingConfig(steps=2))
        found["codes"].append(drawn.tolist())
    return found


class _Drawn(Weights):
    """Stands for a published base's weights."""

    def __contains__(self, name):
        return not lora.is_adapter(name)

    def read(self, name, shape, box=None):
        noise = torch.randn(
            shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))
        )
        return (1 + noise / 9 if len(shape) == 1 else noise / shape[-1] ** 0.5)[box or ...]


def adapters(folder, backend, **_):
    """Three steps of LoRA on Janus, and then drawing with guidance."""
    from benchmarks.published.stand_ins import janus_config

    base = {"name": "", "config": janus_config(num_layers=1, grid=2)}
    base["token_ids"] = {"bos": 0, "boi": 1, "pad": 2}
    untuned = family_named("janus").describe(base)
    model = trainable_generator(replace(untuned, lora={"rank": 4, "alpha": 4}))
    config = TrainConfig(batch_size=4, activation_checkpointing=True)
    state = TrainState.allocate(model, config, backend)
    rng = np.random.default_rng(0)
    initialise(model, 0, backend, _Drawn())
    texts = [Text([0, *range(3, 3 + n), 1] if n else ()) for n in (0, 4, 3, 2)]
    batch = [Example("text_to_image", text, rng.integers(64, size=(2, 2))) for text in texts]
    length = 6 if backend.fixed_shapes else None
    step = TrainStep(state, config, backend, seed=0)
    inputs = model.inputs([batch[row] for row in backend.own_rows(range(4))], length)
    losses = [step([backend.put(inputs)], 0.02)["loss"].cpu().item() for _ in range(3)]
    sampler = model.eval().sampler(runtime(backend))
    with backend.autocast():
        codes = sampler.images(batch[2:], [(0, 0), (0, 1)], SamplingConfig())
    frozen = sorted({str(each.dtype) for each in state.inherited_tensors().values()})
    return {"losses": losses, "codes": codes.tolist(), "frozen": frozen}


def pipeline(folder, backend, family, frozen_weights="full", **_):
    """Three steps of LoRA on a pipeline's denoiser, and then drawing with guidance."""
    from benchmarks.published.pipelines import random_pipeline, spec_of

    untuned = spec_of(family, random_pipeline(family), (32, 48))
    model = trainable_generator(replace(untuned, lora={"rank": 4, "alpha": 4}))
    weights = Quantizing(_Drawn())
    if frozen_weights != "full":
        quantize(model, frozen_weights)
    config = TrainConfig(batch_size=4, activation_checkpointing=True)
    state = TrainState.allocate(model, config, backend)
    initialise(model, 0, backend, weights)
    draw = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    width = untuned.text_encoder["shape"][1]
    lengths = (8,) * 4 if untuned.family.pads_prompts else (8, 5, 3, 6)
    blank = Text((), {STATES: draw((8, width))})
    texts = [Text([0], {STATES: draw((length, width))}, blank) for length in lengths]
    shape = *untuned.grid, untuned.latents.channels
    batch = [
        Example("text_to_image", text, draw(shape), noise_key=(row,))
        for row, text in enumerate(texts)
    ]
    step = TrainStep(state, config, backend, seed=0)
    inputs = model.inputs([batch[row] for row in backend.own_rows(range(4))], None)
    losses = [step([backend.put(inputs)], 0.04)["loss"].cpu().item() for _ in range(3)]
    sampler = model.eval().sampler(runtime(backend))
    with backend.autocast():
        latents = sampler.images(batch[2:], [(0, 0), (0, 1)], SamplingConfig(steps=2))
    held = held_bytes(state.inherited_tensors().values(), backend)
    return {"losses": losses, "latents": latents.flatten()[::50].tolist(), "frozen": held}


def adversarial(folder, backend):
    """Two steps of a VAE beside its discriminators, and its reconstructions by the average."""
    vae = create_autoencoder(autoencoder((8, 8), stages=((2, 8),), levels=(8, 5, 5, 5), norm=True))

    def read(name):
        layer = name.rsplit(".", 2)[0].replace("embedder.embedder", "stem")
        shape = shapes[layer.replace("encoder.", "").replace("layers.", "") + ".weight"]
        if "convolution" not in name:
            return torch.full(shape[:1], float("weight" in name or "var" in name))
        return _Drawn().read(name, (shape[0], shape[1:].numel())).view(shape)

    model = PerceptualTokenizer(vae, LossConfig(1, 1, enlarge=2), read)
    shapes = {name: each.shape for name, each in model.network.named_parameters()}
    config = TrainConfig(batch_size=4, ema_decay=0.5)
    state = TrainState.allocate(model, config, backend)
    initialise(model, 0, backend)
    pixels = np.random.default_rng(0).integers(256, size=(4, 16, 16, 3), dtype=np.uint8)
    pixels = torch.from_numpy(pixels[list(backend.own_rows(range(4)))])
    inputs = (pixels, torch.tensor(1.0), torch.tensor(1.0))
    step = TrainStep(state, config, backend, 0)
    found = [step([backend.put(inputs)], 1e-3) for _ in range(2)]
    with torch.no_grad(), state.average.applied():
        copies = model.decode(model.encode(backend.put(pixels)))
        backend.end_step()
    losses = [each[name].cpu().item() for each in found for name in ("loss", "discriminator_loss")]
    return {"losses": losses, "mean": backend.collect(copies).float().mean().item()}


def settle(folder, backend):
    """XLA's count of compilations after each step, and after each of three drawings."""
    from torch_xla.debug import metrics

    steps = []
    options = {"steps": 16, "eval_every": 4, "checkpoint_every": 4, "log_every": 2}
    options |= {"warmup_steps": 3, "microbatch_size": 2, "activation_checkpointing": True}

    def count():
        steps.append(compilations())
        return False

    with mock.patch.object(backend, "backward", wraps=backend.backward) as backward:
        state = toy.train(folder, backend=backend, should_stop=count, dropout=0.1, **options)
    drawings = []
    for seed, lengths in enumerate([(2, 5, 0, 3), (1, 1, 6, 4), (3, 0, 2, 2)]):
        draw(state.model, backend, lengths, seed)
        drawings.append(compilations())
    fallbacks = metrics.executed_fallback_ops()
    torch.unique(torch.ones(3).to(backend.device))
    control = metrics.executed_fallback_ops()
    found = {"steps": steps, "drawings": drawings, "traced": backward.call_count}
    return found | {"fallbacks": fallbacks, "control": control}


def collectives(folder, backend, precision):
    """The calls of a step with two microbatches, by their names and the type of their tensors."""
    calls = collections.Counter()

    def counted(name):
        def call(tensor=None, *arguments, **options):
            first = next(x for x in (tensor, *options.values()) if torch.is_tensor(x))
            calls[f"{name} {first.dtype}"] += first.numel() > 2
            return real(*([] if tensor is None else [tensor]), *arguments, **options)

        real = getattr(torch.distributed, name)
        return mock.patch.object(torch.distributed, name, call)

    config = TrainConfig(batch_size=8, microbatch_size=1, optimizer="muon")
    state = TrainState.allocate(transformer().to("meta"), config, backend)
    initialise(state.model, 0, backend)
    batch = [
        toy.ToyObjective(config, backend).batch(0, each, 0)
        for each in microbatches(config, backend)
    ]
    with contextlib.ExitStack() as stack:
        for name in ("all_gather_into_tensor", "reduce_scatter_tensor", "all_reduce"):
            stack.enter_context(counted(name))
        spy = stack.enter_context(mock.patch.object(optimizers, "orthogonalise", wraps=lambda x: x))
        TrainStep(state, config, backend, seed=0)(batch, 0.01)
    return {"calls": +calls, "matrices": sum(len(call.args[0]) for call in spy.call_args_list)}


def restart(folder, backend):
    """How many programs were looked for in the cache, and how many of those were not there."""
    from torch_xla.debug import metrics

    backend.keep_programs_in(str(folder))
    toy.train(tempfile.mkdtemp(dir=folder.parent), backend=backend, steps=1, vae=True)
    backend.end_step()
    return {n: metrics.counter_value(n) for n in metrics.counter_names() if "PersistentCache" in n}


def main(device, folder):
    # Every gloo group has threads of its own, and scenes would make hundreds.
    fsdp.Group, fsdp.init_device_mesh = map(functools.cache, (fsdp.Group, fsdp.init_device_mesh))
    if device == "tpu":
        pallas.attach()
        device = "xla"
    for name, (scene, mesh, options) in json.loads((folder / "scenes.json").read_text()).items():
        compute = ComputeConfig(device=device, mesh=MeshConfig(*mesh))
        precision = options.get("precision", "auto")
        divisible = not options.get("vae")
        backend = create_backend(compute, precision, divisible)
        result = (vars(programs) | globals())[scene](
            folder / options.pop("folder", name), backend, **options
        )
        (folder / f"{name}-{os.environ['RANK']}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
