"""Whether a run's models fit its devices, from the settings alone and without torch.

Even building a huge model could take hours. This counts only what is certain.
`tessera plan` estimates the rest.
"""

import os

from flows.config import RunConfig
from infra.devices.accelerators import GIB, gpus
from infra.devices.compute import ComputeConfig, local_memory_bytes, num_local_cores, num_local_gpus
from infra.devices.mesh import Mesh
from infra.errors import UserError
from infra.tracking.registry import CHAMPION
from tasks.stages.train_dalle.config import DalleSettings
from tasks.stages.train_vae.config import VaeSettings
from tasks.training.sizing.splitting import check_batch, check_generator

MOST_GPUS = 1024
_BYTES_PER_WEIGHT = {"adamw": 16, "muon": 12, "adafactor": 8}  # With its gradient and state.


def check_capacity(compute: ComputeConfig, run: RunConfig, with_dalle: bool) -> None:
    """Raise if a new model cannot fit. The size of one that is reused is not known here."""
    spec = run.model_spec
    models = []
    if not run.vae.reuse and not (with_dalle and run.dalle.init not in (None, CHAMPION)):
        models.append(("vae", spec.autoencoder.kind.min_parameters(run.vae.model), run.vae.train))
    if with_dalle and not run.dalle.init:
        models.append(("dalle", spec.family.min_parameters(spec), run.dalle.train))
    place, available = _memory(compute)
    for stage, count, train in models:
        if (needed := count * _BYTES_PER_WEIGHT[train.optimizer]) > available:
            raise UserError(
                f"{stage}.model has at least {count:,} parameters. With their gradients and the "
                f"optimizer's state they take {needed // GIB:,} GiB, but {place} only "
                f"{available // GIB:,}. Make the model smaller, or see `tessera plan`."
            )


def _memory(compute: ComputeConfig) -> tuple[str, int]:
    """Name and count all the memory that a job could have. A cluster may grow to any size."""
    is_here = compute.target == "local" or (
        compute.target == "ray" and not os.getenv("RAY_ADDRESS")
    )
    if is_here and not compute.accelerator and not compute.uses_xla:
        if not compute.uses_gpus(count := num_local_gpus()):
            return "this machine has", local_memory_bytes()
        import torch

        sizes = (torch.cuda.get_device_properties(n).total_memory for n in range(count))
        return "this machine's GPUs have", sum(sizes)
    device = compute.named_accelerator or gpus()[-1]
    count = device.num_chips or MOST_GPUS
    name = f"a {device.name} has" if device.is_tpu else f"even {count:,} of the {device.name} have"
    return name, count * device.memory_bytes


def expected_mesh(compute: ComputeConfig) -> Mesh:
    """Return the mesh of a slice or of this machine, or else the smallest possible one."""
    count = compute.num_chips or compute.mesh.min_devices
    if compute.target == "local" and not (compute.uses_xla or compute.accelerator):
        count = compute.num_processes(num_local_gpus(), num_local_cores())
    return compute.mesh.on(count)


def check_meshes(mesh: Mesh, vae: VaeSettings, dalle: DalleSettings, with_dalle: bool) -> None:
    if with_dalle:
        if not dalle.init or dalle.lora.rank:  # Otherwise the architecture is the parent's.
            check_generator(mesh, dalle.model, bool(dalle.lora.rank))
        check_batch(mesh, dalle.train.batch_size, "dalle")
    check_batch(mesh.without_model_axis(), vae.train.batch_size, "vae")
