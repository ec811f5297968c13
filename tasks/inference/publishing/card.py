"""A model's card: what it draws, how to use it, how it was trained and how good it is."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infra.errors import UserError
from infra.storage.manifest import Manifest
from infra.tracking import RECIPE_TAG, registry
from models.config import SamplingConfig
from models.family import PublishedFamily
from models.tasks import TASKS
from tasks.artifacts.captions import training_captions
from tasks.artifacts.kinds import source
from tasks.artifacts.lineage import ancestry, evaluation_of, shards_of
from tasks.artifacts.pinning.pretrained import licence_of
from tasks.artifacts.published import is_published
from tasks.artifacts.stored_models import StoredModel
from tasks.data.check.report import counted
from tasks.evaluation.metrics.junk import junk_warning, lesser_warnings
from tasks.metrics import metrics_heading, works_on_pixels
from tasks.reporting.markdown import code, join, metrics_table, section, table

SAMPLES = "samples.png"
_MAX_PROMPT_LENGTH = 120
_LIMITS = "It knows only what is in the data behind it, and shares their biases."
_TERMS = "Their licences apply to this model too."
_AS_PUBLISHED = """\
With Tessera installed, in the folder:

```sh
tessera generate hf:. "a prompt"
```"""
_SERVE = """\
With Python 3.11 or later, in this folder:

```sh
pip install -r requirements.txt
mlflow models serve -m . --env-manager local --port 5001
curl -s localhost:5001/invocations -H 'Content-Type: application/json' \\
  -K - <<< "user = tessera:$(cat ~/.tessera/password)" \\
  -d {request}
```

Each `image` in the answer is a PNG file in base64. The weights are safetensors and JSON, and \
`code/` has the Python that runs them."""


@dataclass(frozen=True)
class Findings:
    """What the run that made a model has recorded of it."""

    metrics: Mapping[str, float] = field(default_factory=dict)
    method: str = ""
    """How the metrics that need a pretrained model were measured."""
    recipe: str = ""

    @classmethod
    def of(cls, stored: StoredModel) -> "Findings":
        if registry.is_registry_uri(stored.uri):
            version = registry.resolve(stored.uri)
            return cls(
                *registry.evaluation(version), registry.run_tags(version).get(RECIPE_TAG, "")
            )
        evaluation = evaluation_of(stored.uri, stored.sampling)
        return cls(evaluation.metrics) if evaluation else cls()


def model_card(
    stored: StoredModel,
    folder: str | None = None,
    has_samples: bool = False,
    is_bundle: bool = True,
) -> str:
    """Write the card for the registry, or for strangers who get a `folder` of that name."""
    name, _ = registry.name_and_number(stored.uri) or (folder, None)
    findings = Findings.of(stored)
    is_public = folder is not None
    warning = junk_warning(findings.metrics)
    examples = training_captions(stored).examples
    prompts = [each for each in examples if len(each) <= _MAX_PROMPT_LENGTH] or [
        each[:_MAX_PROMPT_LENGTH] for each in examples[:2]
    ]
    prompt = prompts[0] if prompts else "a prompt"
    bases = _bases(stored)
    uses = _uses(stored, prompt, is_public) if is_bundle else [_AS_PUBLISHED]
    spec = stored.spec
    elsewhere = ""
    has_adapter = spec.lora and spec.has_base_weights
    if is_public and isinstance(spec.family, PublishedFamily) and (has_adapter or not is_bundle):
        sampling = SamplingConfig(**stored.sampling)
        elsewhere = spec.family.usage(spec, prompt, sampling, is_merged=not is_bundle)
    return join(
        f"# {name}",
        warning and f"**Warning.** {warning}",
        *(f"**Warning.** {each}" for each in lesser_warnings(findings.metrics)),
        _introduction(stored),
        f"![What it draws for some prompts]({SAMPLES})" if has_samples else None,
        section("Example prompts", "\n".join(f"- {code(each)}" for each in prompts)),
        section("Use", elsewhere, *uses),
        section("Training", table(["", ""], _training(stored, findings.recipe, is_public))),
        section(
            metrics_heading(findings.metrics), metrics_table(findings.metrics), findings.method
        ),
        section("Built on", table(["Part", "Model", "Licence"], bases), _TERMS if bases else ""),
        section("Limits", _LIMITS),
    )


def with_gutters(card: str) -> str:
    """Space out a card's tables for MLflow's page, which leaves nothing between columns."""
    return re.sub(r"(?m)^\| .+", lambda row: re.sub(r"(?<=[^|]) \| ", "&emsp; | ", row[0]), card)


def _bases(stored: StoredModel) -> list[tuple[str, str, str]]:
    spec = stored.spec
    parts = {
        "Generator": spec.base,
        "Text encoder": spec.text_encoder,
        "Autoencoder": spec.autoencoder.base,
    }
    rows = []
    for part, base in parts.items():
        if base:
            is_folder = Path(base["name"]).is_absolute()
            name = _place(base["name"], True) if is_folder else code(base["name"], in_table=True)
            terms = licence_of(base)
            licence = "Its card could not be fetched"
            if terms is not None:
                licence = ", ".join(code(each, True) for each in terms.values())
            revision = code(base["revision"][:12])
            rows.append((part, f"{name} at {revision}", licence or "Not stated in its card"))
    return rows


def _introduction(stored: StoredModel) -> str:
    spec = stored.spec
    default, *others = (f"{width} by {height}" for height, width in spec.shapes)
    sizes = f"{default} pixels"
    if step := spec.family.size_multiple:
        sizes += f" by default, and their sides may be any multiples of {step}"
    elif others:
        sizes += f" by default, and it also draws {', '.join(others)} (width by height)"
    adapters = f" Its LoRA adapters have rank {spec.lora['rank']}." if spec.lora else ""
    trigger = f" Its trigger is {code(spec.trigger)}: put that in a prompt." if spec.trigger else ""
    return f"{spec.family.introduction(spec)}{trigger} Its images are {sizes}.{adapters}"


def _uses(stored: StoredModel, prompt: str, is_public: bool) -> Iterator[str]:
    if is_public:
        request = json.dumps({"dataframe_records": [{"prompt": prompt, "seed": 1}]})
        yield _SERVE.format(request=shlex.quote(request))
    literal = json.dumps(" ".join(prompt.split()), ensure_ascii=False)
    lines = [
        "from tasks import load_bundle\n",
        f'bundle = load_bundle("{"." if is_public else stored.uri}")',
        *(
            "bundle." + TASKS[task].usage.replace('"a prompt"', literal)
            for task in stored.spec.tasks
        ),
    ]
    yield "With Tessera installed:"
    yield "\n".join(["```python", *lines, "```"])


def _training(stored: StoredModel, recipe: str, is_public: bool) -> list[tuple[str, str]]:
    """List what can still be found out about a model's training."""
    rows = [("Recipe", code(recipe, in_table=True))] if recipe else []
    try:
        own, *parents = ancestry(stored.uri)
        shards = shards_of(stored.uri)
        vae = own.dalle and source(own.dalle, "vae")
    except (OSError, UserError):  # A model is of use without its storage.
        return rows
    if shards:
        sources = shards.details["config"]["source"]
        counts = shards.metrics
        sources = [sources] if isinstance(sources, str) else sources
        paths = [each if isinstance(each, str) else each["path"] for each in sources[:3]]
        places = [_place(each, is_public) for each in paths]
        more = f" and {len(sources) - 3:,} more" if len(sources) > 3 else ""
        rows += [
            ("Data", ", ".join(places) + more),
            ("Images", f"{counts['num_train']:,} to train on, {counts['num_eval']:,} held out"),
            *_curation(shards, is_public),
        ]
    if parents and not is_published(parents[0].model):
        rows.append(("Fine-tuned from", _place(parents[0].model, is_public)))
    if own.dalle and "steps" in own.dalle.metrics:
        rows.append(("Generator", _schedule(own.dalle, shards and shards.metrics["num_train"])))
    if vae and not works_on_pixels(vae.metrics):
        rows.append(("VAE", _schedule(vae, None) if "steps" in vae.metrics else "Reused"))
    return rows


def _curation(data: Manifest, is_public: bool) -> Iterator[tuple[str, str]]:
    if data.metrics.get("dropped"):
        yield "Dropped by curation", counted(data.details["reasons"].items())
    if count := data.metrics.get("model_labelled"):
        name = data.details["captioner"]
        by = _place(name, is_public) if Path(name).is_absolute() else code(name, in_table=True)
        yield "Captions", f"{count:,} are model-labelled, by {by}"


def _schedule(output: Manifest, num_images: Any) -> str:
    steps = output.metrics["steps"]
    batch_size = output.settings["train"]["batch_size"]
    epochs = f" ({round(steps * batch_size / num_images, 1):,g} epochs)" if num_images else ""
    batch = "one image" if batch_size == 1 else f"{batch_size:,} images"
    own = output.metrics.get("trained_parameters", 0)
    return (
        f"{output.metrics['parameters']:,.0f} parameters, {f'of which {own:,.0f} ' if own else ''}"
        f"trained for {steps:,.0f} steps of {batch}{epochs}"
    )


def _place(place: str, is_public: bool) -> str:
    """Show where something came from, without any command, password or signature.

    A path is cut to its last name, and for strangers so is a URL.
    """
    if place.startswith("pipe:"):
        return "a command's output"
    if not registry.is_registry_uri(place):
        place = re.sub(r"(?<=://)[^/]*@", "", place.partition("?")[0] if "://" in place else place)
        place = place if "://" in place and not is_public else place.rstrip("/").rpartition("/")[2]
    return code(place, in_table=True)
