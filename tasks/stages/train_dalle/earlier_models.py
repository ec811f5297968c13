"""Generators that were trained before a fault was mended, and are not trained again for it.

Some were tuned on a published autoencoder's codes that were chosen by the wrong rule. Others have a
description that names another fit or background than their data had.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from infra.storage.manifest import File, Manifest, digest
from models.io.published import HubRef
from tasks.artifacts.bundles import autoencoder_of, content_digest, keep_description, select
from tasks.artifacts.kinds import output_uri, source
from tasks.artifacts.migrations.commit_keys import code_rule_of, earlier_imports
from tasks.artifacts.migrations.ignored_settings import key_under
from tasks.artifacts.outputs import find_intact
from tasks.artifacts.parts import OutputFolder
from tasks.artifacts.published import is_published
from tasks.artifacts.stored_models import StoredModel, find_model
from tasks.data.shards import ShardSet
from tasks.jobs.job import Job
from tasks.reporting import say, warn
from tasks.stages.encode.encoding import Encoding
from tasks.stages.train_dalle.config import DalleSettings, DalleSpec
from tasks.stages.train_dalle.inputs import training_inputs
from tasks.stages.train_vae.config import VaeSettings
from tasks.stages.train_vae.task import reused_vae


def choose_code_rule(
    vae: VaeSettings, dalle: DalleSettings, shards: ShardSet, seed: int, root: str
) -> tuple[VaeSettings, DalleSettings]:
    """Return the settings with the autoencoder that this run must use, if it has a code rule.

    The rule for choosing codes is in a VAE's description, so the two rules never share tokens and
    their losses are never compared. A run that has already been finished on the old codes keeps
    them. Any other run gets the family's rule, even if its parent had the old one.
    The settings are as `parents.inherit` gives them.
    """
    if not vae.reuse:
        return vae, dalle
    reused = reused_vae(vae, shards.policy)
    rule = code_rule_of(reused.files)
    if not rule:
        return vae, dalle
    for old_vae, old_dalle in _with_old_codes(vae, dalle, reused, root):
        if _is_trained(old_vae, old_dalle, shards, seed, root):
            warn(
                "This model was tuned on other codes than its base knows. It is kept, and any run "
                "that trains, such as one with another seed, uses the right ones."
            )
            return old_vae, old_dalle
    if not _has_old_codes(reused.files):
        return vae, dalle
    base = reused.autoencoder.base or {}
    base = {**base, **rule, "digest": HubRef.of(base).content()}
    files = keep_description(replace(reused.autoencoder, base=base))
    corrected = StoredModel(reused.uri, files, {}).copy_to(root)
    return replace(vae, reuse=corrected.uri), dalle


def adopt_mislabelled(job: Job, tokens: Manifest, vae: Manifest) -> None:
    """Commit the job's output without training, if only its description has to change.

    A model on a reused VAE once kept that VAE's fit and background, whatever its own data had.
    Its weights are those that the job would make.
    """
    if "vae" not in vae.inputs or Manifest.find(job.output):
        return
    for earlier in OutputFolder(job.root, "dalle").finished():
        if not _differs_only_in_policy(earlier, job, tokens, vae):
            continue
        if (intact := find_intact(earlier.uri)[0]) is None:
            continue
        files = intact.files | select(vae.files)
        job.manifest(files=files, metrics=intact.metrics, details=intact.details).commit()
        say("These weights are trained already. The model now prepares inputs as its data were.")
        return


def _has_old_codes(files: Mapping[str, File]) -> bool:
    return not code_rule_of(files).items() <= (autoencoder_of(files).base or {}).items()


def _with_old_codes(
    vae: VaeSettings, dalle: DalleSettings, reused: StoredModel, root: str
) -> Iterator[tuple[VaeSettings, DalleSettings]]:
    """Yield each form that these settings may have had when the old rule was in use."""
    if _has_old_codes(reused.files):
        yield vae, dalle
        return
    parent = Manifest.load(dalle.init) if dalle.init else None
    if not is_published(parent.details["origin"] if parent else vae.reuse):
        return
    for copy in earlier_imports(parent.files if parent else reused.files, root, any_code_rule=True):
        if _has_old_codes(copy.files):
            yield replace(vae, reuse=copy.uri), replace(dalle, init=copy.uri if parent else None)


def _is_trained(
    vae: VaeSettings, dalle: DalleSettings, shards: ShardSet, seed: int, root: str
) -> bool:
    # The first has the VAE's own fit and background, and the second has those of the data.
    for model in (find_model(str(vae.reuse)), reused_vae(vae, shards.policy)):
        tokenizer = Manifest(model.uri, "vae", "", files=select(model.files, "vae"))
        tokens = Manifest.find(Encoding(shards, tokenizer, root, dalle.mirror).output.uri)
        if tokens is None:
            continue
        inputs = training_inputs(root, tokens, tokenizer, dalle)
        settings = inputs.key_settings | {"seed": seed}
        key = key_under(root, DalleSpec.KIND, DalleSpec.VERSION, inputs.digests, settings)
        if find_intact(output_uri(root, DalleSpec.KIND, key))[0]:
            return True
    return False


def _differs_only_in_policy(earlier: Manifest, job: Job, tokens: Manifest, vae: Manifest) -> bool:
    if digest(earlier.settings) != digest(job.settings):
        return False
    if earlier.inputs | {"tokens": tokens.key} != job.inputs:
        return False
    theirs = source(earlier, "tokens")
    if theirs is None or theirs.inputs | {"vae": tokens.inputs["vae"]} != tokens.inputs:
        return False
    return _without_policy(earlier.files) == _without_policy(vae.files)


def _without_policy(files: Mapping[str, File]) -> object:
    description = replace(autoencoder_of(files), image={}).files()["vae.json"]
    weights = {name: file for name, file in select(files, "vae").items() if name != "vae.json"}
    return description, content_digest(weights)
