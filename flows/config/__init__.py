"""The run configuration: the YAML schema and the `--set` keys."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import pydantic

from flows.config import documents, mtf, pipes, settings
from flows.config.autoencoder import refuse_unused, with_kinds_defaults
from flows.config.generator import build_generator
from flows.config.values import read
from infra import storage
from infra.devices.compute import ComputeConfig
from infra.errors import UserError
from infra.text import decode
from infra.tracking.registry import CHAMPION
from models.config import SamplingConfig
from models.spec import AutoencoderSpec, ModelSpec
from tasks.artifacts.published import is_published
from tasks.data.config import EVAL_IMAGES, DataConfig
from tasks.evaluation.config import EvaluateConfig
from tasks.evaluation.promotion.config import PromoteConfig
from tasks.evaluation.subject.config import ChooseConfig
from tasks.maintenance.config import HousekeepingConfig
from tasks.stages import STAGES, Stage
from tasks.stages.curate.config import CurateConfig
from tasks.stages.train_dalle.config import DalleSettings, model_spec
from tasks.stages.train_vae.config import VaeSettings

_RECIPES = Path(__file__).parents[1] / "recipes"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_WANDB_PROJECT = re.compile(r"([\w.-]+/)?[^/\\#?%:]{1,128}")


@dataclass(frozen=True)
class PlanConfig:
    mfu: float = field(default=0.3, metadata={"gt": 0, "le": 1})
    """The share of the devices' peak speed that training is taken to reach."""
    price: float | None = field(default=None, metadata={"ge": 0})
    """Dollars for one GPU or TPU chip for an hour. By default, a round on-demand price."""
    images: int | None = field(default=None, metadata={"ge": 1})
    """The number of images to train on. By default, those on this machine are counted."""


class RunConfig(pydantic.BaseModel):
    model_config = settings.STRICT

    name: str = "tessera"
    """The name of the registered model and of its MLflow experiment."""
    seed: int = pydantic.Field(default=0, ge=0)
    """Seeds the first weights, the order of samples and all noise."""
    storage: str | None = None
    """Any fsspec URL for what the run makes. By default, `storage` in `TESSERA_HOME`."""
    artifacts: str | None = None
    """A folder, `gs://` or `s3://` URL for MLflow's files. It holds from a name's first run on."""
    until: Stage = "register"
    """The last stage to run. Of this and `--until`, the earlier holds."""
    tensorboard: str | None = None
    """A folder on the flow's machine, in which TensorBoard gets the curves and previews too."""
    wandb: str | None = None
    """A Weights & Biases PROJECT or ENTITY/PROJECT, which gets the curves and images too."""
    data: DataConfig = DataConfig()
    """The images and captions."""
    curate: CurateConfig = CurateConfig()
    """Writing captions, and dropping copies and junk. Nothing is done unless it is asked for."""
    vae: VaeSettings = VaeSettings()
    """The autoencoder, which turns images into latents."""
    dalle: DalleSettings = DalleSettings()
    """The generator."""
    sampling: SamplingConfig = SamplingConfig()
    """How the model draws in previews, in evaluation, and by default once registered."""
    choose: ChooseConfig = ChooseConfig()
    """How the best checkpoint is found, if `dalle.lora.checkpoints` keeps several."""
    evaluate: EvaluateConfig = EvaluateConfig()
    """What is measured and shown after training."""
    promote: PromoteConfig = PromoteConfig()
    """Whether a new version becomes `champion`, or else `challenger`."""
    compute: ComputeConfig = ComputeConfig()
    """Where training runs."""
    housekeeping: HousekeepingConfig = HousekeepingConfig()
    """Deleting old versions on a schedule, under `--nightly`. It has no effect on a run."""
    plan: PlanConfig = PlanConfig()
    """What `tessera plan` assumes. It has no effect on a run."""
    _given: frozenset[str] = frozenset()
    _from_recipe: frozenset[str] = frozenset()
    _typed_sources: frozenset[str] = frozenset()
    _recipe: str = ""

    @classmethod
    def of(
        cls,
        values: Mapping[str, Any],
        data: str | None = None,
        overrides: Sequence[str] = (),
        recipe: Mapping[str, Any] | None = None,
    ) -> Self:
        """Validate a `recipe`, with `values`, `data` and `overrides` laid over it."""
        changes = settings.parse(cls, overrides)
        chosen = settings.merge(values, {"data": {"source": data}} if data else {})
        merged = settings.merge(settings.merge(recipe or {}, chosen), changes)
        given = frozenset(settings.keys_of(merged))
        from_recipe = given.difference(settings.keys_of(chosen), settings.keys_of(changes))
        dalle = merged.get("dalle")
        if isinstance(dalle, Mapping) and isinstance(dalle.get("model"), Mapping):
            merged["dalle"] = {**dalle, "model": build_generator(dalle["model"], from_recipe)}
        if "vae" in merged:
            merged["vae"] = with_kinds_defaults(merged["vae"])
        run = settings.build(cls, merged)
        if run.data.eval_images is None and "data.eval_fraction" not in given:
            run = run.model_copy(update={"data": replace(run.data, eval_images=EVAL_IMAGES)})
        refuse_unused(run.vae, given - from_recipe)
        run._given = given
        run._from_recipe = from_recipe
        run._typed_sources = pipes.typed_sources(data, changes)
        return run

    @pydantic.field_serializer("dalle")
    def _with_the_familys_settings(self, dalle: DalleSettings) -> dict[str, Any]:
        return asdict(dalle)

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if not _NAME.fullmatch(self.name):
            raise ValueError(
                f"The name {self.name!r} should be letters, digits, dots, dashes and underscores."
            )
        if self.tensorboard and not storage.is_local(self.tensorboard):
            raise ValueError(f"tensorboard should be a local folder, not {self.tensorboard}.")
        if self.wandb and not _WANDB_PROJECT.fullmatch(self.wandb):
            raise ValueError(f"wandb should be PROJECT or ENTITY/PROJECT, not {self.wandb!r}.")
        if self.vae.pixel_range and not is_published(self.vae.reuse):
            raise ValueError("vae.pixel_range is for a published tokenizer in vae.reuse.")
        if self.vae.pixel_range not in (None, (-1, 1), (0, 1)):
            raise ValueError("vae.pixel_range should be [-1, 1] or [0, 1].")
        if self.dalle.lora.alpha and not self.dalle.lora.rank:
            raise ValueError("dalle.lora.alpha goes with dalle.lora.rank.")
        unfrozen = [self.vae.train] if self.dalle.lora.rank else [self.vae.train, self.dalle.train]
        if any(train.frozen_weights in ("fp8", "nf4") for train in unfrozen):
            raise ValueError("frozen_weights is for the base of a generator under dalle.lora.rank.")
        if self.vae.eval_source and not self.vae.source:
            raise ValueError(
                "vae.eval_source goes with vae.source. Without that, use data.eval_source."
            )
        for gate, judge in {"max_frechet_distance": "features", "min_clip_score": "clip"}.items():
            if getattr(self.promote, gate) is not None and not getattr(self.evaluate, judge):
                raise ValueError(f"promote.{gate} needs a model in evaluate.{judge}.")
        holds_out_none = self.dalle.every_image and not self.data.eval_source
        if holds_out_none and (self.dalle.train.patience or self.evaluate.is_scored):
            raise ValueError(
                "dalle.train.patience and the judges under `evaluate` need held-out images. Leave "
                "them out, or set dalle.every_image=false."
            )
        if self.dalle.lora.milestones and self.dalle.train.patience:
            raise ValueError("dalle.train.patience chooses too. Set dalle.lora.checkpoints=1.")
        if self.dalle.prior.images and not self.dalle.init:
            raise ValueError("dalle.prior.images are drawn by the model in dalle.init. Set that.")
        if self.dalle.prior.images and not self.class_prompt:
            raise ValueError('Prior preservation needs choose.subject_class, such as "dog".')
        if self.evaluate.guidances and not self.evaluate.features:
            raise ValueError("evaluate.guidances needs a model in evaluate.features.")
        if min(self.evaluate.guidances, default=0) < 0:
            raise ValueError("Each of evaluate.guidances should be 0 or more.")
        if not self.vae.reuse and self.dalle.init in (None, CHAMPION):
            spec = self.model_spec
            spec.autoencoder.check(spec.buckets)
            if not self.dalle.init and "train_dalle" in self.stages():
                spec.check()
        return self

    @property
    def given(self) -> frozenset[str]:
        """The dotted keys that a recipe, a file or an override set, even to their defaults."""
        return self._given

    @property
    def typed_sources(self) -> frozenset[str]:
        """The sources of data that `data` or an override gave, and not a file."""
        return self._typed_sources

    @property
    def from_recipe(self) -> frozenset[str]:
        """Those of the given keys that only one of Tessera's own recipes set."""
        return self._from_recipe

    @property
    def model_spec(self) -> ModelSpec:
        """The model that these settings describe, if it has no parent and reuses no VAE."""
        return model_spec(self.dalle, AutoencoderSpec(self.vae.model, self.data.policy.as_json()))

    @property
    def class_prompt(self) -> str | None:
        """What the class images of prior preservation show, if that is known."""
        kind = self.choose.class_of(self.data.trigger)
        return self.dalle.prior.prompt or (kind and f"a photo of a {kind}")

    @property
    def recipe(self) -> str:
        """The recipe or the file that it was read from, in words."""
        return self._recipe

    @property
    def root(self) -> str:
        return storage.root_or_default(self.storage)

    @property
    def vae_root(self) -> str:
        own = self.vae.storage and not (self.vae.reuse or self.dalle.init)
        return storage.absolute(str(self.vae.storage)) if own else self.root

    def stages(self, until: str = "register") -> tuple[Stage, ...]:
        """Return the stages that will be run."""
        if until not in STAGES:
            raise UserError(f"There is no stage {until}. The stages are {', '.join(STAGES)}.")
        stages = STAGES[: min(STAGES.index(until), STAGES.index(self.until)) + 1]
        is_wanted = {
            "curate": self.curate.is_asked_for(self.data),
            "choose": bool(self.dalle.lora.milestones),
        }
        return tuple(stage for stage in stages if is_wanted.get(stage, True))


def recipes() -> list[str]:
    return sorted(path.stem for path in _RECIPES.glob("*.yaml"))


def load_config(
    config: str,
    data: str | None = None,
    name: str | None = None,
    overrides: Sequence[str] = (),
    notes: list[str] | None = None,
) -> RunConfig:
    """Read a recipe, a YAML file or DALLE-mtf's JSON, and lay the other arguments over it.

    Warnings about the file are added to `notes`.
    """
    given = [each.partition("=")[0].strip() for each in overrides]
    if data:
        given.append("data.source")
    values, recipe = _read(config, given, [] if notes is None else notes)
    if name:
        values["name"] = name
    label = values.pop("recipe")
    run = RunConfig.of(values, data, overrides, recipe)
    run._recipe = label
    return run


def _read(
    config: str, given: Collection[str], notes: list[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the values that the user's file gives, and those that Tessera's recipes give."""
    url = str(_RECIPES / f"{config}.yaml") if config in recipes() else storage.absolute(config)
    try:
        content = documents.read_file(url)
    except (FileNotFoundError, IsADirectoryError):
        near = "".join(
            f" Did you mean {n}?" for n in difflib.get_close_matches(config, recipes(), 1)
        )
        raise UserError(
            f"{config} is neither a file nor a recipe ({', '.join(recipes())}).{near} Data are "
            "given with --data."
        ) from None
    if theirs := mtf.parse(content, url):
        values = mtf.translate(theirs, url, given, notes)
    else:
        values = _read_yaml(decode(content, url), config)
    base = values.pop("recipe", None)
    if base is not None and base not in recipes():
        raise UserError(f"{config} builds on {base!r}, but the recipes are {', '.join(recipes())}.")
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "-", Path(url).stem).strip("_.-") or "tessera"
    own = config if config in recipes() else Path(url).name
    names = {"name": stem, "recipe": f"{own}, based on {base}" if base else own}
    inherited = _read(base, given, notes)[1] if base else {}
    if config in recipes():
        return names, settings.merge(inherited, values)
    return names | values, inherited


def _read_yaml(content: str, config: str) -> dict[str, Any]:
    """Return the values in a config file, with the `recipe` that it builds on."""
    document = documents.load_yaml(content, config)
    if not isinstance(document, documents.Group):
        raise UserError(f"{config} should hold settings such as `name: birds`, one to a line.")
    # At the top of a file, null leaves a setting or a whole group as the recipe has it.
    for name, value in list(document.items()):
        if isinstance(value, documents.Scalar) and value.is_null:
            del document[name]
    recipe = document.pop("recipe", None)
    base = {} if recipe is None else {"recipe": read(recipe, str, "recipe")}
    return read(document, RunConfig) | base
