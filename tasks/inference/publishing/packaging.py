"""Saving a bundle as an MLflow model that runs without Tessera."""

import base64
import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args

import numpy as np

from infra.images import encode_png
from infra.storage.manifest import File, digest
from infra.tracking.serving_guard import PACKAGE_PREFIX, guard_files
from models.config import SamplingConfig
from models.request import SETTINGS
from tasks.artifacts.bundles import BUNDLE_IN_MODEL, autoencoder_of, spec_of, write_bundle

_REQUIREMENTS = ("mlflow", "numpy", "pandas", "pillow", "safetensors", "tokenizers", "torch")
_ROOT = Path(__file__).parents[3]
_COPIED = {
    "infra/images.py": "infra/images.py",
    "preprocessing.py": "tasks/inference/preprocessing.py",
    "pyfunc.py": "tasks/inference/publishing/pyfunc.py",
}
"""Where each file of a saved model's code comes from, besides those of `models`."""
_OUTPUTS = {
    "prompt": "string",
    "seed": "long",
    "image": "string",
    "caption": "string",
    "score": "double",
    "drawn_caption": "string",
    "nearest_caption": "string",
}


def save_model(files: Mapping[str, File], sampling: Mapping[str, Any], scratch: Path) -> Path:
    """Save the model inside `scratch`, and return its folder. Nothing is loaded or pickled."""
    import mlflow.pyfunc

    # It would warn of an environment that has no pip, as none of uv's has. The model needs none.
    logging.getLogger("mlflow.utils.environment").setLevel(logging.ERROR)
    bundle = scratch / Path(BUNDLE_IN_MODEL).name
    model = scratch / "model"
    write_bundle(files, sampling, bundle)
    package = _write_code(scratch)
    signature, example = interface(sampling) if "transformer.json" in files else _vae_interface()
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
    """Name the requirements that only some models have."""
    if base := autoencoder_of(files).base:
        yield base["library"]
    if "transformer.json" not in files:
        return
    spec = spec_of(files)
    yield from (each["library"] for each in spec.references)
    if spec.family.keeps_adapters:
        yield from ("peft", "bitsandbytes")
    if spec.text_encoder:
        yield "sentencepiece"
    if "edges_to_image" in spec.tasks:
        yield "opencv-python-headless"


def _write_code(scratch: Path) -> Path:
    """Copy the code into a package named after its content.

    It then clashes neither with a user's `models.py` nor with another version in one process.
    """
    code = {name: (_ROOT / source).read_text("utf-8") for name, source in _COPIED.items()}
    for path in _ROOT.glob("models/**/*.py"):
        code[path.relative_to(_ROOT).as_posix()] = path.read_text("utf-8")
    code["infra/__init__.py"] = ""
    code |= guard_files()
    package = scratch / f"{PACKAGE_PREFIX}{digest(code)[:12]}"
    for name, text in code.items():
        path = package / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    return package


def interface(sampling: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return the signature of a whole model, and an example of its input."""
    import pandas as pd
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    def optional(columns: Mapping[str, str]) -> Schema:
        return Schema([ColSpec(kind, name, required=False) for name, kind in columns.items()])

    own_defaults = asdict(SamplingConfig(**sampling))
    inputs = {"prompt": "string", "input_image": "string"}
    parameters = [ParamSpec("task", "string", "generate")]
    for name, setting in SETTINGS.items():
        if setting.column:
            inputs[setting.column] = _mlflow_type(setting.type)
        if setting.is_parameter and name != "batch_size":
            # A signature cannot say None, so 0 stands for it.
            default = own_defaults.get(name, setting.default) or 0
            kind = _mlflow_type(setting.type)
            parameters.append(ParamSpec(setting.parameter or name, kind, default))
    signature = ModelSignature(optional(inputs), optional(_OUTPUTS), ParamSchema(parameters))
    return signature, pd.DataFrame({"prompt": ["a red circle"], "seed": [0]})


def _mlflow_type(annotation: Any) -> str:
    """Name a setting's type, which may be optional. Images travel as text, in base64."""
    types = get_args(annotation) or [annotation]
    if int in types:
        return "long"
    return "double" if float in types else "string"


def _vae_interface() -> tuple[Any, Any]:
    """Return the signature of a VAE alone, and an example of its input."""
    import pandas as pd
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema

    inputs = Schema([ColSpec("string", "input_image")])
    outputs = Schema([ColSpec("string", "image")])
    black = base64.b64encode(encode_png(np.zeros((8, 8, 3), np.uint8))).decode()
    return ModelSignature(inputs, outputs), pd.DataFrame({"input_image": [black]})
