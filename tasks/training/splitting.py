"""Whether a mesh can divide a model and its batches. No torch is needed here."""

import math

from infra.compute import ComputeConfig, num_local_cores, num_local_gpus
from infra.errors import UserError
from infra.mesh import Mesh
from models.config import TABLE_MULTIPLE, TransformerConfig
from tasks.config import DalleSettings, VaeSettings


def expected_mesh(compute: ComputeConfig) -> Mesh:
    """The mesh of a slice or of this machine. For other devices, the smallest possible."""
    count = compute.num_chips or compute.mesh.min_devices
    if compute.target == "local" and not (compute.uses_xla or compute.accelerator):
        count = compute.num_processes(num_local_gpus(), num_local_cores())
    return compute.mesh.on(count)


def check_meshes(mesh: Mesh, vae: VaeSettings, dalle: DalleSettings, with_dalle: bool) -> None:
    if with_dalle:
        if not dalle.init:  # Otherwise the architecture is the parent's.
            check_transformer(mesh, dalle.model)
        check_batch(mesh, dalle.train.batch_size, "dalle")
    check_batch(mesh.without_model_axis(), vae.train.batch_size, "vae")


def check_batch(mesh: Mesh, batch_size: int, stage: str) -> None:
    if batch_size % mesh.num_replicas:
        raise UserError(
            f"{stage}.train.batch_size is {batch_size}, but the mesh splits that batch "
            f"{mesh.num_replicas} ways. Use a multiple, such as "
            f"{batch_size + -batch_size % mesh.num_replicas}."
        )


def check_transformer(mesh: Mesh, config: TransformerConfig) -> None:
    most = math.gcd(config.num_heads, config.inner_width, TABLE_MULTIPLE)
    if most % mesh.model:
        model = math.gcd(most, mesh.model)
        fitting = Mesh(mesh.data, mesh.fsdp * mesh.model // model, model)
        raise UserError(
            f"compute.mesh.model={mesh.model} must divide the {config.num_heads} heads, the MLP's "
            f"width of {config.inner_width} and {TABLE_MULTIPLE}. One that fits: {fitting.flags}"
        )
    if mesh.model > 1 and config.width % mesh.fsdp:
        fsdp = math.gcd(config.width, mesh.fsdp)
        fitting = Mesh(mesh.num_replicas // fsdp, fsdp, mesh.model)
        raise UserError(
            f"Beside a model axis, compute.mesh.fsdp={mesh.fsdp} must divide the width of "
            f"{config.width}. One that fits: {fitting.flags}"
        )
