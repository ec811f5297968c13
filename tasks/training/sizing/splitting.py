"""Whether a mesh can divide a model and its batches. No torch is needed here."""

import math

from infra.devices.mesh import Mesh
from infra.errors import UserError
from models.config import TABLE_MULTIPLE, GeneratorConfig
from models.generators import family_named


def check_batch(mesh: Mesh, batch_size: int, stage: str) -> None:
    if batch_size % mesh.num_replicas:
        raise UserError(
            f"{stage}.train.batch_size is {batch_size}, but the mesh splits that batch "
            f"{mesh.num_replicas} ways. Use a multiple, such as "
            f"{batch_size + -batch_size % mesh.num_replicas}."
        )


def check_generator(mesh: Mesh, config: GeneratorConfig, has_adapters: bool = False) -> None:
    if mesh.model == 1:
        return
    sizes = family_named(config.type).split_sizes(config)
    if has_adapters or sizes is None:
        raise UserError(
            "LoRA and published generators are not split along compute.mesh.model. Shard their "
            f"weights instead: {Mesh(mesh.data, mesh.fsdp * mesh.model, 1).flags}"
        )
    num_heads, inner_width, width = sizes
    most = math.gcd(num_heads, inner_width, TABLE_MULTIPLE)
    if most % mesh.model:
        model = math.gcd(most, mesh.model)
        fitting = Mesh(mesh.data, mesh.fsdp * mesh.model // model, model)
        raise UserError(
            f"compute.mesh.model={mesh.model} must divide the {num_heads} heads, the MLP's "
            f"width of {inner_width} and {TABLE_MULTIPLE}. One that fits: {fitting.flags}"
        )
    if width % mesh.fsdp:
        fsdp = math.gcd(width, mesh.fsdp)
        fitting = Mesh(mesh.num_replicas // fsdp, fsdp, mesh.model)
        raise UserError(
            f"Beside a model axis, compute.mesh.fsdp={mesh.fsdp} must divide the width of "
            f"{width}. One that fits: {fitting.flags}"
        )
