"""The run configuration: the YAML schema and the `--set` keys."""

import difflib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import pydantic

from flows.config import documents, mtf, pipes, settings
from infra import storage
from infra.devices.compute import ComputeConfig
from infra.errors import UserError
from infra.text import decode
from infra.tracking.registry import CHAMPION
from models.config import SamplingConfig
from tasks.artifacts.published import is_published
from tasks.data.config import DataConfig
from tasks.evaluation.config import EvaluateConfig
from tasks.evaluation.promotion.config import PromoteConfig
from tasks.stages import STAGES, Stage
from tasks.stages.curate.config import CurateConfig
from tasks.stages.train_dalle.config import DalleSettings, check_pairing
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
    """The image tokenizer."""
    dalle: DalleSettings = DalleSettings()
    """The transformer."""
    sampling: SamplingConfig = SamplingConfig()
    """How the model draws in previews, in evaluation, and by default once registered."""
    evaluate: EvaluateConfig = EvaluateConfig()
    """What is measured and shown after training."""
    promote: PromoteConfig = PromoteConfig()
    """Whether a new version becomes `champion`, or else `challenger`."""
    compute: ComputeConfig = ComputeConfig()
    """Where training runs."""
    plan: PlanConfig = PlanConfig()
    """What `tessera plan` assumes. It has no effect on a run."""
    _given: frozenset[str] = frozenset()
    _recipe: str = ""
    _typed_sources: frozenset[str] = frozenset()

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _note_what_was_given(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        run = validate(values)
        if isinstance(values, Mapping):
            run._given = frozenset(settings.keys_of(values))
        return run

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
        if self.vae.eval_source and not self.vae.source:
            raise ValueError(
                "vae.eval_source goes with vae.source. Without that, use data.eval_source."
            )
        for gate, judge in {"max_frechet_distance": "features", "min_clip_score": "clip"}.items():
            if getattr(self.promote, gate) is not None and not getattr(self.evaluate, judge):
                raise ValueError(f"promote.{gate} needs a model in evaluate.{judge}.")
        if self.evaluate.guidances and not self.evaluate.features:
            raise ValueError("evaluate.guidances needs a model in evaluate.features.")
        if min(self.evaluate.guidances, default=0) < 0:
            raise ValueError("Each of evaluate.guidances should be 0 or more.")
        size, step = self.data.image_size, self.vae.model.reduction
        if size % step and not self.vae.reuse and self.dalle.init in (None, CHAMPION):
            raise ValueError(
                f"data.image_size is {size}, but the VAE makes a token of every {step} pixels "
                f"each way. Use a multiple of {step}, such as {-(-size // step) * step}."
            )
        if not (self.vae.reuse or self.dalle.init) and "train_dalle" in self.stages():
            check_pairing(self.vae.model, size, self.dalle)
        return self

    @property
    def given(self) -> frozenset[str]:
        """The dotted keys that a recipe, a file or an override set, even to their defaults."""
        return self._given

    @property
    def typed_sources(self) -> frozenset[str]:
        """The sources of data that `data` or an override gave, and not a file."""
        return self._typed_sources

    def with_typed_sources(self, data: str | None, overrides: Sequence[str]) -> Self:
        run = self.model_copy()
        run._typed_sources = pipes.typed_sources(data, settings.parse(RunConfig, overrides))
        return run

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
        """Those that will be run."""
        if until not in STAGES:
            raise UserError(f"There is no stage {until}. The stages are {', '.join(STAGES)}.")
        stages = STAGES[: min(STAGES.index(until), STAGES.index(self.until)) + 1]
        return tuple(s for s in stages if s != "curate" or self.curate.is_asked_for(self.data))


def recipes() -> list[str]:
    return sorted(path.stem for path in _RECIPES.glob("*.yaml"))


def load_config(
    config: str,
    data: str | None = None,
    name: str | None = None,
    overrides: Sequence[str] = (),
    notes: list[str] | None = None,
) -> RunConfig:
    """`config` is a recipe's name, a YAML file or DALLE-mtf's JSON. The rest is laid over it.

    Warnings about the file are added to `notes`.
    """
    given = [each.partition("=")[0].strip() for each in overrides] + ["data.source"] * bool(data)
    values = _read(config, given, [] if notes is None else notes)
    if data:
        values = settings.merge(values, {"data": {"source": data}})
    if name:
        values["name"] = name
    recipe = values.pop("recipe")
    run = settings.build(RunConfig, values, overrides)
    run._recipe = recipe
    return run.with_typed_sources(data, overrides)


def _read(config: str, given: Collection[str], notes: list[str]) -> dict[str, Any]:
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
        values = documents.load_yaml(decode(content, url), config)
    if not isinstance(values, dict):
        raise UserError(f"{config} should hold settings such as `name: birds`, one to a line.")
    # A heading with everything under it commented out reads as null.
    values = {key: value for key, value in values.items() if value is not None}
    base = values.pop("recipe", None)
    if base is not None and base not in recipes():
        raise UserError(f"{config} builds on {base!r}, but the recipes are {', '.join(recipes())}.")
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "-", Path(url).stem).strip("_.-") or "tessera"
    own = config if config in recipes() else Path(url).name
    values = {"name": stem, "recipe": f"{own}, based on {base}" if base else own} | values
    return settings.merge(_read(base, given, notes) if base else {}, values)
