"""The models that a run starts from, and all that can be checked of them before any work."""

import os
from dataclasses import replace
from pathlib import Path

from flows.config import RunConfig
from infra.errors import UserError, import_extra
from infra.tracking.registry import CHAMPION
from models.io import remote_code
from models.io.published import HubRef
from models.spec import Reference
from tasks.artifacts.pinning.pretrained import hub_errors_as_user_errors
from tasks.artifacts.published import is_published
from tasks.artifacts.stored_models import StoredModel, find_model
from tasks.data.shards import ShardSet
from tasks.stages.encode_text import pin_encoder
from tasks.stages.train_dalle.config import model_spec
from tasks.stages.train_dalle.earlier_models import choose_code_rule
from tasks.stages.train_dalle.parents import (
    check_lora_has_parent,
    inherited_architecture,
    inherited_text,
    likely_parent,
)
from tasks.stages.train_vae.network import fetch_network
from tasks.stages.train_vae.task import reused_vae


def with_right_codes(run: RunConfig, data: ShardSet) -> RunConfig:
    """Choose the rule by which a published autoencoder encodes, once the parent is in place."""
    vae, dalle = choose_code_rule(run.vae, run.dalle, data, run.seed, run.root)
    return run.model_copy(update={"vae": vae, "dalle": dalle})


def check_starting_point(run: RunConfig, trains: bool) -> None:
    """Check the parent, the reused VAE and the text encoder. `trains` is about the generator."""
    dalle = run.dalle
    bases = []
    encoder = None
    # A champion's own checks wait for the data, since it may have to be downloaded.
    name = likely_parent(dalle, run.name) if dalle.init != CHAMPION or dalle.retrain.start else None
    parent = find_model(name) if name else None
    if trains and dalle.text.encoder:
        if parent:
            parent.spec.family.check_text_encoder()
        encoder = pin_encoder(dalle.text.encoder, dalle.text.max_tokens)
        bases.append(encoder)
    if parent:
        bases += _check_parent(run, parent, encoder, trains)
    elif trains and dalle.init != CHAMPION:
        check_lora_has_parent(dalle)
    if run.vae.reuse and name:
        find_model(run.vae.reuse)
    elif run.vae.reuse:
        autoencoder = reused_vae(run.vae, run.data.policy).autoencoder
        bases += filter(None, [autoencoder.base])
        if trains:
            model_spec(dalle, autoencoder).check()
    elif run.vae.is_trained and not dalle.init and run.vae.loss.perceptual_weight:
        fetch_network(run.vae.loss.network)
    family = (parent.spec if parent else run.model_spec).family
    if trains and dalle.masked_loss and not family.takes_loss_weights:
        raise UserError(f"A {family.noun} has no masked loss. Leave dalle.masked_loss out.")
    if trains and dalle.lora.rank:
        remote_code.switch_off("peft")
        import_extra("peft", "finetune")
    folders = [base["name"] for base in bases if Path(base["name"]).is_absolute()]
    if folders and run.compute.target == "tpu" and run.compute.tpu.rent:
        raise UserError(
            f"A rented slice cannot read {folders[0]}. Name the model as it is on the Hugging "
            "Face Hub."
        )


def _check_parent(
    run: RunConfig, parent: StoredModel, encoder: Reference | None, trains: bool
) -> list[Reference]:
    """Return the published models that it builds on."""
    spec = parent.spec
    model = inherited_architecture(spec, run.dalle, run.given, run.from_recipe)
    autoencoder = spec.autoencoder
    if spec.base:
        reused = reused_vae(replace(run.vae, reuse=parent.uri), run.data.policy, any_size=False)
        autoencoder = reused.autoencoder
    dalle = replace(run.dalle, model=model, text=inherited_text(spec, run.dalle, run.given))
    child = model_spec(dalle, autoencoder, spec, encoder)
    child.check()
    if run.compute.uses_xla and not spec.family.runs_on_xla:
        raise UserError(f"A {spec.family.noun} runs on GPUs and CPUs, and not through XLA.")
    if trains:
        spec.family.check_training(child)
    if trains and spec.base and is_published(parent.uri):
        _check_downloads(spec.references)
        _check_memory(run)
    return spec.references


@hub_errors_as_user_errors()
def _check_downloads(references: list[Reference]) -> None:
    """A pipeline's weights are downloaded only once a stage needs them, which may be much later."""
    for reference in references:
        others = reference.get("others", [])  # Such as SDXL's second text encoder.
        for component in [reference, *others]:
            HubRef.of(reference | component).check_weights_can_be_had()


def _check_memory(run: RunConfig) -> None:
    from flows.planning.plan import Plan  # They import torch.
    from infra.devices.backends.base import NO_QUANTIZING_ON_MPS

    compute = run.compute
    if compute.target == "local":  # What is only planned for must not stand in for what is here.
        run = run.model_copy(update={"compute": replace(compute, accelerator=None)})
    elif compute.target == "ray" and os.getenv("RAY_ADDRESS") and not compute.accelerator:
        return  # The cluster's devices are not known yet.
    plan = Plan.of(run)
    if compute.uses_apple_gpu and plan.models["dalle"].frozen_weights != "full":
        raise UserError(NO_QUANTIZING_ON_MPS)
    if not plan.fits:
        raise UserError(plan.shortfall())
