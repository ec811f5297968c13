"""Saving a bundle as an MLflow model that runs without Tessera."""

import base64
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from infra.images import encode_png
from infra.storage.manifest import File, digest
from infra.tracking.serving_guard import PACKAGE_PREFIX, guard_files
from models.config import SamplingConfig
from tasks.artifacts.bundles import BUNDLE_IN_MODEL, autoencoder_of, spec_of, write_bundle

_REQUIREMENTS = ("mlflow", "numpy", "pandas", "pillow", "safetensors", "tokenizers", "torch")
_COPIED = ("infra/images.py",)
_ROOT = Path(__file__).parents[3]


def save_model(files: Mapping[str, File], sampling: Mapping[str, Any], scratch: Path) -> Path:
    """Returns the model's folder, inside `scratch`. No weights are loaded and nothing pickled."""
    import mlflow.pyfunc

    bundle = scratch / Path(BUNDLE_IN_MODEL).name
    model = scratch / "model"
    write_bundle(files, sampling, bundle)
    package = _write_code(scratch)
    signature, example = _interface(sampling) if "transformer.json" in files else _vae_interface()
    requirements = sorted({*_REQUIREMENTS, *_libraries(files)})
    mlflow.pyfunc.save_model(
        model,
        loader_module=f"{package.name}.pyfunc",
        data_path=str(bundle),
        code_paths=[str(package)],
        signature=signature,
        input_example=example,
        # A local label such as +cpu names a build that a package index does not have.
        pip_requirements=[f"{name}=={version(name).split('+')[0]}" for name in requirements],
    )
    return model


def _libraries(files: Mapping[str, File]) -> Iterator[str]:
    """Those that only some models need."""
    if base := autoencoder_of(files).base:
        yield base["library"]
    if "transformer.json" not in files:
        return
    spec = spec_of(files)
    yield from (each["library"] for each in spec.references)
    if spec.text_encoder:
        yield "sentencepiece"
    if "edges_to_image" in spec.tasks:
        yield "opencv-python-headless"


def _write_code(scratch: Path) -> Path:
    """Copy the code into a package named after its content.

    It then clashes neither with a user's `models.py` nor with another version in one process.
    """
    paths = [*(_ROOT / "models").rglob("*.py"), *(_ROOT / name for name in _COPIED)]
    code = {path.relative_to(_ROOT).as_posix(): path.read_text("utf-8") for path in paths}
    for path in (Path(__file__).with_name("pyfunc.py"), _ROOT / "tasks/inference/preprocessing.py"):
        code[path.name] = path.read_text("utf-8")
    code["infra/__init__.py"] = ""
    code |= guard_files()
    package = scratch / f"{PACKAGE_PREFIX}{digest(code)[:12]}"
    for name, text in code.items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text(text, "utf-8")
    return package


def _interface(sampling: Mapping[str, Any]) -> tuple[Any, Any]:
    import pandas as pd
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    def columns(**types: str) -> Schema:
        return Schema([ColSpec(kind, name, required=False) for name, kind in types.items()])

    signature = ModelSignature(
        columns(
            prompt="string",
            input_image="string",
            seed="long",
            negative_prompt="string",
            init_image="string",
            mask_image="string",
        ),
        columns(
            prompt="string",
            seed="long",
            image="string",
            caption="string",
            score="double",
            drawn_caption="string",
            nearest_caption="string",
        ),
        ParamSchema(
            [
                ParamSpec("task", "string", "generate"),
                ParamSpec("count", "long", 1),
                ParamSpec("best_of", "long", 0),
                ParamSpec("mode", "string", "double"),
                ParamSpec("guidance", "double", float(sampling["guidance"])),
                ParamSpec("temperature", "double", float(sampling["temperature"])),
                ParamSpec("top_k", "long", sampling["top_k"]),
                ParamSpec("top_p", "double", float(sampling["top_p"])),
                ParamSpec("steps", "long", SamplingConfig(**sampling).steps),
                ParamSpec("strength", "double", 0.0),
            ]
        ),
    )
    return signature, pd.DataFrame({"prompt": ["a red circle"], "seed": [0]})


def _vae_interface() -> tuple[Any, Any]:
    import pandas as pd
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema

    inputs, outputs = (Schema([ColSpec("string", name)]) for name in ("input_image", "image"))
    black = base64.b64encode(encode_png(np.zeros((8, 8, 3), np.uint8))).decode()
    return ModelSignature(inputs, outputs), pd.DataFrame({"input_image": [black]})
