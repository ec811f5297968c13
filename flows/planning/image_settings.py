"""The image settings that a run takes over from the model that it starts from."""

from dataclasses import replace

from flows.config import RunConfig
from infra.images import ImagePolicy
from tasks.artifacts.lineage import shards_of
from tasks.artifacts.published import is_published
from tasks.artifacts.stored_models import find_model
from tasks.data.shards import ShardSet
from tasks.stages.train_dalle.parents import likely_parent


def with_parents_images(run: RunConfig) -> RunConfig:
    """Fill in each image setting that the user left unset from the parent or the reused VAE."""
    if not _unset_image_settings(run):
        return run
    model = likely_parent(run.dalle, run.name)
    if not model and not is_published(run.vae.reuse):  # A published autoencoder takes any size.
        model = run.vae.reuse
    return with_images_of(run, _training_policy(model)) if model else run


def with_images_of(run: RunConfig, policy: ImagePolicy) -> RunConfig:
    """Fill in each image setting that the user left unset from a policy."""
    theirs = policy.as_settings()
    inherited = {name: theirs[name] for name in _unset_image_settings(run)}
    # Buckets and one oblong shape exclude each other, and what the user set wins.
    if run.data.fit == "bucket":
        inherited.pop("image_width", None)
    elif run.data.image_width and inherited.get("fit") == "bucket":
        del inherited["fit"]
    return run.model_copy(update={"data": replace(run.data, **inherited)})


def _unset_image_settings(run: RunConfig) -> list[str]:
    return [name for name in run.data.policy.as_settings() if f"data.{name}" not in run.given]


def _training_policy(model: str) -> ImagePolicy:
    """Find how a model's images were prepared. Asking its shards first saves downloading it."""
    if shards := shards_of(model):
        return ShardSet(shards).policy
    return find_model(model).policy
