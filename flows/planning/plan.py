"""What a run would train, where, and whether it fits. Nothing is started."""

import dataclasses
import functools
import itertools
import os
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from flows.config import RunConfig
from flows.planning.capacity import MOST_GPUS, check_capacity, check_meshes, expected_mesh
from flows.planning.image_settings import with_images_of
from infra.devices import accelerators
from infra.devices.accelerators import GIB, Accelerator
from infra.devices.backends import Backend
from infra.devices.compute import ComputeConfig, local_memory_bytes
from infra.devices.mesh import Mesh
from infra.errors import UserError
from infra.images import ImagePolicy
from infra.tpu.request import build_request
from infra.tracking.registry import CHAMPION
from models.autoencoders.perceptual import PerceptualTokenizer
from models.interfaces import Generator, Trainable
from models.io.loading import create_autoencoder, trainable_generator
from models.spec import ModelSpec
from tasks.artifacts.published import describe_published, is_published, no_generator
from tasks.jobs.stored_text import bytes_per_caption
from tasks.stages.encode_text import choose_encoder
from tasks.stages.train_dalle.config import model_spec
from tasks.stages.train_dalle.parents import inherited_text
from tasks.training.config import TrainConfig
from tasks.training.sizing.cost import USABLE, Cost, usable
from tasks.training.sizing.precision import can_use_fp16


@dataclass(frozen=True)
class Fit:
    """One model's training on one device of a mesh."""

    parameters: int
    mesh: Mesh
    microbatch_size: int
    bytes: dict[str, int]
    """The parts of a step."""
    peaks: dict[str, int]
    """The most bytes in a "step", and with a generator in a "preview" and an "encode" batch."""
    batch_sizes: dict[str, int]
    """The samples that a device takes at once in each of those."""
    fits: bool
    flops_per_sample: float
    frozen_weights: str
    activation_checkpointing: bool
    recomputed_share: float

    @property
    def total(self) -> int:
        return max(self.peaks.values())


@dataclass(frozen=True)
class Plan:
    run: RunConfig
    device: Accelerator
    mesh: Mesh
    stored_parent: ModelSpec | None = None
    """The model that it starts from, if the caller has looked that up."""

    @classmethod
    def of(cls, run: RunConfig) -> "Plan":
        compute = run.compute
        largest = ComputeConfig(accelerator=accelerators.gpus()[-1].name)
        check_capacity(largest, run, True)  # What any mesh could hold gets a remedy.
        device = compute.named_accelerator
        if device is None and compute.target == "tpu":  # Of a kind whose memory is not known.
            device = Accelerator(compute.tpu.type or "tpu", 0, 0.0)
        if device is None and compute.uses_gpus(torch.cuda.device_count()):
            device = Backend.on("cuda").accelerator
        if device is None and compute.uses_apple_gpu:
            device = Backend.on("mps").accelerator
        mesh = expected_mesh(compute)
        return cls(run, device or accelerators.cpu(local_memory_bytes(), mesh.size), mesh)

    @functools.cached_property
    def _parent(self) -> ModelSpec | None:
        """The stored or published model that it starts from, if there is one."""
        if self.stored_parent:
            return self.stored_parent
        dalle = self.run.dalle
        model = dalle.retrain.start if dalle.init == CHAMPION else dalle.init
        if not (model and is_published(model)):
            return None
        _, parent = describe_published(model)
        if parent is None:
            raise no_generator(model)
        return parent

    @functools.cached_property
    def spec(self) -> ModelSpec:
        """The model that it would train, with its captions at their limit."""
        run = self.run
        spec = run.model_spec
        if parent := self._parent:
            text = inherited_text(parent, run.dalle, run.given)
            autoencoder = parent.autoencoder
            encoder = parent.text_encoder
            if parent.family.size_multiple:
                policy = with_images_of(run, ImagePolicy(**autoencoder.image)).data.policy
                autoencoder = replace(autoencoder, image=policy.as_json())
                encoder = choose_encoder(None, text.max_tokens, encoder, run.root)
            dalle = replace(run.dalle, model=parent.config, text=text)
            spec = model_spec(dalle, autoencoder, parent, encoder)
        elif run.vae.reuse and is_published(run.vae.reuse):
            published, _ = describe_published(run.vae.reuse)
            spec = replace(spec, autoencoder=replace(published, image=spec.autoencoder.image))
        return spec

    def generator(self) -> Generator:
        """Build it on the meta device."""
        self.spec.check()
        return trainable_generator(self.spec)

    def cache_bytes_per_image(self) -> int:
        """Return the most that an image's latents and one caption's states take in storage."""
        encoder = self.spec.text_encoder
        latents = self.spec.autoencoder.bytes_per_image * (1 + self.run.dalle.mirror)
        return latents + (bytes_per_caption(encoder) if encoder else 0)

    @property
    def text_length(self) -> int:
        """A pipeline's limit is one that captions do reach, or are padded to."""
        spec = self.spec
        return spec.max_text_tokens if spec.family.size_multiple else self.run.dalle.text.max_tokens

    def _vae(self) -> Trainable:
        vae = self.run.vae
        model = create_autoencoder(self.run.model_spec.autoencoder)
        if vae.loss.perceptual_weight:  # Its network's weights are never asked for here.
            return PerceptualTokenizer(model, vae.loss, lambda _: torch.empty(0))
        return model

    @functools.cached_property
    def models(self) -> dict[str, Fit]:
        """How each model fits. No data are read, so the text is taken to be at its limits."""
        run = self.run
        fits = {}
        check_meshes(self.mesh, run.vae, run.dalle, "train_dalle" in run.stages())
        if (run.vae.is_trained and not self._parent) or "train_dalle" not in run.stages():
            vae = Cost(self._vae())
            fits["vae"] = self._fit(vae, run.vae.train, self.mesh.without_model_axis())
        if "train_dalle" in run.stages():
            cost = Cost(self.generator(), self.text_length)
            fits["dalle"] = self._fit(cost, run.dalle.train, self.mesh)
        return fits

    @property
    def fits(self) -> bool:
        return all(each.fits for each in self.models.values())

    def _fit(self, cost: Cost, config: TrainConfig, mesh: Mesh) -> Fit:
        is_chosen = config.precision not in ("auto", "fast")
        half = config.precision != "fp32" if is_chosen else self.device.name != "cpu"
        in_fp16 = config.precision == "fp16" if is_chosen else not self.device.has_bfloat16
        if in_fp16 and not can_use_fp16(cost.model, config.precision):
            half = False
        devices = self.run.compute, mesh, half, self.device.memory_bytes
        config = cost.least_lossy(config, *devices)
        layout = cost.layout(config, *devices)
        memory = layout.memory
        size = layout.microbatch_size
        parts = dataclasses.asdict(memory)
        parts["activations"] = size * parts.pop("per_sample")
        most = self._images_in_a_preview, self.run.data.images_per_shard
        sizes, peaks = cost.batches(layout, self.device, *most)
        fits = max(peaks.values()) <= usable(self.device.memory_bytes)
        flops = cost.model.estimate(cost.text_length).flops
        recomputes = bool(config.activation_checkpointing)
        savings = config.frozen_weights, recomputes, config.recomputed_share * recomputes
        return Fit(
            cost.num_parameters, layout.mesh, size, parts, peaks, sizes, fits, flops, *savings
        )

    @property
    def _images_in_a_preview(self) -> int:
        """How many it would draw at once, given room."""
        evaluate = self.run.evaluate
        num_prompts = len(evaluate.prompts) or evaluate.num_prompts
        return min(evaluate.batch_size, num_prompts * evaluate.preview_samples)

    def remedy(self) -> str | None:
        """Find the mildest change that makes it fit, and return what a user would type."""
        if self.fits:
            return None
        for flags, plan in self._alternatives():
            try:
                if plan.fits:
                    return " ".join(flags)
            except UserError:  # That mesh does not divide this model.
                continue
        return None

    def _alternatives(self) -> Iterator[tuple[list[str], "Plan"]]:
        """Yield other plans and their flags: savings, then more devices, then a new optimizer."""
        stages = [name for name, each in self.models.items() if not each.fits]
        frugal = {"microbatch_size": None, "activation_checkpointing": True}
        for savings in (frugal, frugal | {"optimizer": "adafactor"}):
            flags = []
            run = self.run
            for stage in stages:
                settings = getattr(run, stage)
                own = vars(settings.train)
                changed = {k: v for k, v in savings.items() if own[k] not in (v, "auto")}
                flags += [f"--set {stage}.train.{k}={_typed(v)}" for k, v in changed.items()]
                update = {stage: replace(settings, train=replace(settings.train, **changed))}
                run = run.model_copy(update=update)
            yield flags, Plan(run, self.device, self.mesh)
            for more, device, mesh in self._larger():
                yield flags + more, Plan(run, device, mesh)

    def _larger(self) -> Iterator[tuple[list[str], Accelerator, Mesh]]:
        device = self.device
        size = self.mesh.size
        model = self.mesh.model
        key = "compute.tpu.type" if self.run.compute.target == "tpu" else "compute.accelerator"
        if device.is_tpu:
            choices = [(each, each.num_chips or 1) for each in accelerators.slices_like(device)]
        else:
            choices = [(each, size) for each in (device, *accelerators.gpus())]
            gpu = accelerators.named("h100") if device.name == "cpu" else device
            choices += [(gpu, 2**n) for n in range(MOST_GPUS.bit_length())]
        widths = [model] + [ways for ways in (2, 4, 8) if ways > model]
        for (each, count), ways in itertools.product(choices, widths):
            if count >= size and count % ways == 0:
                mesh = Mesh(1, count // ways, ways)
                flags = [] if each == device else [f"--set {key}={each.name}"]
                if mesh != self.mesh:
                    flags.append(mesh.flags)
                yield flags, each, mesh

    def shortfall(self) -> str:
        name, fit = max(self.models.items(), key=lambda item: item[1].total)
        remedy = self.remedy()
        return (
            f"Training the {'VAE' if name == 'vae' else 'generator'} needs about "
            f"{fit.total / GIB:.1f} GiB on each device, and {self.device.name} has "
            f"{USABLE * self.device.memory_bytes / GIB:.1f} to use. "
            + (f"It would fit with: {remedy}" if remedy else "Make the model smaller.")
        )

    def places(self) -> dict[str, str]:
        """Say where each stage runs."""
        compute = self.run.compute
        cluster = os.environ.get("RAY_ADDRESS")
        ray = f"the Ray cluster at {cluster}" if cluster else "Ray on this machine"
        tpu = " ".join(filter(None, ["a", compute.tpu.type, "TPU slice"]))
        job = {"local": "this machine", "ray": ray, "tpu": tpu}[compute.target]
        workers = ray if cluster else "this machine"
        places = {"shard": workers, "curate": workers, "register": "this machine"}
        places["encode"] = job if compute.encodes_on_target else workers
        return {stage: places.get(stage, job) for stage in self.run.stages()}

    def tpu_request(self) -> dict[str, Any] | None:
        """Return the request for a slice, with stand-ins for its ID and for what is not set."""
        run = self.run
        tpu = self.run.compute.tpu
        if run.compute.target != "tpu" or not tpu.rent:
            return None
        tpu = replace(tpu, project=tpu.project or "your-project", zone=tpu.zone or "your-zone1-a")
        root = run.root if run.storage else "gs://your-bucket"
        return build_request(tpu, root, run.name, uuid.UUID(int=0, version=4), 3600 * tpu.max_hours)

    def as_json(self) -> dict[str, Any]:
        return {
            "config": self.run.model_dump(mode="json"),
            "parameters": list(self.models.values())[-1].parameters,
            "bytes_per_device": max(each.total for each in self.models.values()),
            "fits": self.fits,
            "remedy": self.remedy(),
            "accelerator": {"name": self.device.name, "bytes": self.device.memory_bytes},
            "mesh": dataclasses.asdict(list(self.models.values())[-1].mesh),
            "stages": self.places(),
            "tpu_request": self.tpu_request(),
            "models": {name: dataclasses.asdict(each) for name, each in self.models.items()},
        }


def _typed(value: object) -> str:
    return "null" if value is None else str(value).lower()
