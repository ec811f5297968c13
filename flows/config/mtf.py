"""Translating DALLE-mtf's JSON configs into Tessera's settings.

docs/reference/dalle-mtf.md says what each key becomes. In the settings made here None means
"not set", so that Tessera's own default applies.
"""

import math
import posixpath
import re
from collections.abc import Collection
from typing import Any

from flows.config import documents
from infra import storage
from infra.errors import UserError
from infra.text import decode
from tasks.evaluation.config import EvaluateConfig

_GPT2 = "openai-community/gpt2"
_GPT2_SIZES = (50257, 50258)  # Without and with DALLE-mtf's padding token.
# These match strings too, so that a `#` or a comma inside one is left alone.
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*+"?)|#[^\n]*')
_STRING_OR_LAST_COMMA = re.compile(r'("(?:\\.|[^"\\])*+"?)|,(?=\s*[}\]])')
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
}
# The keys that are read, by type, with DALLE-mtf's defaults where those matter.
_DEFAULTS: dict[type, dict[str, Any]] = {
    bool: {
        "bf_16": False,
        "dataset.tfrecords": None,
        "eval_gumbel_hard": None,
        "recompute_grad": None,
        "train_gumbel_hard": None,
        "use_bf16": False,
    },
    int: {
        "dataset.image_size": None,
        "dim": None,
        "eval_batch_size": None,
        "eval_steps": 0,
        "hidden_dim": 64,
        "image_vocab_size": None,
        "input_channels": None,
        "iterations": None,
        "lr_decay_end": None,
        "max_checkpoints": 5,
        "n_channels": None,
        "n_embd": None,
        "n_heads": None,
        "n_layers": None,
        "num_layers": 3,
        "num_tokens": 512,
        "predict_batch_size": None,
        "predict_steps": None,
        "stack_factor": 1,
        "steps_per_checkpoint": None,
        "temp_anneal_steps": None,
        "text_seq_len": 256,
        "text_vocab_size": 50258,
        "tokens_per_mb_per_replica": None,
        "train_batch_size": None,
        "train_steps": None,
        "warmup_steps": None,
    },
    float: {
        "attention_dropout": None,
        "beta_1": 0.9,
        "beta_2": 0.999,
        "embed_dropout": None,
        "epsilon": 1e-6,
        "epsilon_1": 1e-30,
        "epsilon_2": None,
        "gradient_clipping": 1.0,
        "lr": None,
        "residual_dropout": None,
        "temp": None,
        "temp_start": None,
        "weight_decay": 0,
    },
    str: {
        "dataset.eval_path": None,
        "dataset.train_path": None,
        "layout": "",
        "lr_decay": "cosine",
        "mesh_shape": "",
        "model_path": None,
        "model_type": None,
        "optimizer": "adam",
        "scale_type": "scale_by_depth",
        "tokenizer": None,
        "vae_model": None,
    },
    list: {"convblocks": None},
}
_TYPES = {key: kind for kind, defaults in _DEFAULTS.items() for key in defaults}


def parse(content: bytes, url: str) -> dict[str, Any] | None:
    """Return the values in a DALLE-mtf config, or None if the file is something else."""
    text = decode(content, url)
    if '"model_type"' not in text or not re.match(r"(?:\s*+#.*+)*+\s*\{", text):
        return None
    for pattern in (_STRING_OR_COMMENT, _STRING_OR_LAST_COMMA):
        text = pattern.sub(lambda match: match[1] or "", text)
    return documents.load_json(text, url)


class _File:
    """One config. It remembers which keys were asked for, so that the rest can be named."""

    def __init__(self, values: dict[str, Any], url: str, notes: list[str]) -> None:
        self.url = url
        self.notes = notes
        self._values = dict(values)
        if isinstance(values.get("dataset"), dict):
            dataset = self._values.pop("dataset")
            self._values |= {f"dataset.{key}": value for key, value in dataset.items()}
        self._unread = dict.fromkeys(self._values)

    def __getitem__(self, key: str) -> Any:
        """Return a key's value, or else DALLE-mtf's default."""
        return self.get(key, _DEFAULTS[_TYPES[key]][key])

    def get(self, key: str, default: Any = None) -> Any:
        """Return a key's value, or else `default`. A value of the wrong type is refused."""
        self._unread.pop(key, None)
        value = self._values.get(key)
        if value is None:
            return default
        kind = _TYPES[key]
        if type(value) is not kind and (type(value), kind) != (int, float):
            raise UserError(f"{key} in {self.url} should be {_KINDS[kind]}, not {value!r}.")
        return value

    def note(self, message: str) -> None:
        self.notes.append(f"{posixpath.basename(self.url)}: {message}")

    def note_unread_keys(self) -> None:
        if self._unread:
            self.note(f"these keys have no effect: {', '.join(self._unread)}.")


def translate(
    values: dict[str, Any], url: str, given: Collection[str], notes: list[str]
) -> dict[str, Any]:
    """Return the settings for `RunConfig`, and add whatever cannot take effect to `notes`.

    `given` are the keys that the user lays on top. Their data or storage then serve the whole run.
    """
    file = _File(values, url, notes)
    kind = file["model_type"]
    if kind not in ("vae", "dalle"):
        raise UserError(f'model_type in {url} should be "vae" or "dalle", not {kind!r}.')
    run = {"storage": file["model_path"], "data": _data(file), "compute": _compute(file)}
    if kind == "vae":
        run |= {"vae": _vae(file), "until": "train_vae"}
    else:
        run["vae"] = _paired_vae(file, run)
        run["dalle"] = _dalle(file, _num_image_tokens(run))
        run["evaluate"] = _evaluate(file)
    file.note_unread_keys()
    if "data.source" in given:
        run["data"]["eval_source"] = None
        run["vae"] |= {"source": None, "eval_source": None}
    if "storage" in given:
        run["vae"]["storage"] = None
    return _without_unset(run)


def _paired_vae(file: _File, run: dict[str, Any]) -> dict[str, Any]:
    """Translate the VAE that a transformer's config names. Where they differ, the latter wins.

    An image size or a number of channels that only the VAE's config has is filled in in `run`.
    """
    vae_file = _find_vae(file)
    vae = _vae(vae_file)
    vae_data = _data(vae_file)
    data = run["data"]
    vae["storage"] = vae_file["model_path"]
    if (vae_data["source"], vae_data["eval_source"]) != (data["source"], data["eval_source"]):
        vae |= {"source": vae_data["source"], "eval_source": vae_data["eval_source"]}
    for name in ("image_size", "channels"):
        value = vae_data[name]
        data[name] = data[name] or value
        if value not in (None, data[name]):
            vae_file.note(f"its {name} of {value} gives way to the transformer's {data[name]}.")
    if _compute(vae_file) not in ({}, run["compute"]):
        vae_file.note("mesh_shape and layout give way to the transformer's.")
    num_codes = vae["model"]["num_codes"]
    stated = file["image_vocab_size"]
    if stated not in (None, num_codes):
        file.note(
            f"image_vocab_size is {stated}, but the VAE has {num_codes} codes. Using {num_codes}."
        )
    vae_file.note_unread_keys()
    return vae


def _num_image_tokens(run: dict[str, Any]) -> int:
    model = run["vae"]["model"]
    downsampling = 2 ** len(model["stages"]) * max(1, model["stack_factor"])
    return ((run["data"]["image_size"] or 256) // downsampling) ** 2


def _evaluate(file: _File) -> dict[str, Any]:
    """Size the sample sheet to about as many images as DALLE-mtf would predict."""
    evaluate = {"batch_size": file["predict_batch_size"]}
    if steps := file["predict_steps"]:
        num_images = steps * (evaluate["batch_size"] or 32)
        evaluate["samples_per_prompt"] = math.ceil(num_images / EvaluateConfig.num_prompts)
    return evaluate


def _find_vae(file: _File) -> _File:
    """Open the config that `vae_model` names: beside this one, by its path, or in `configs/`."""
    name = file["vae_model"]
    if not name:
        raise UserError(f"{file.url} has no vae_model, which names the config of its VAE.")
    path = name.removesuffix(".json") + ".json"
    folder = storage.join(file.url, "..")
    places = [path] if "://" in path else [storage.join(folder, path), path, f"configs/{path}"]
    places = list(dict.fromkeys(map(storage.absolute, places)))
    url = next(filter(storage.exists, places), None)
    if url is None:
        raise UserError(f"The vae_model of {file.url} is not at {' or '.join(places)}.")
    values = parse(documents.read_file(url), url) or {}
    if values.pop("model_type", None) != "vae":
        raise UserError(f'{url}, the vae_model of {file.url}, should have "model_type": "vae".')
    return _File(values, url, file.notes)


def _data(file: _File) -> dict[str, Any]:
    """Translate where the images are, and their size and channels."""
    source = file["dataset.train_path"]
    held_out = file["dataset.eval_path"]
    if source and held_out == source:
        file.note("dataset.eval_path is the training data, so a part of that is held out instead.")
        held_out = None
    file.get("dataset.tfrecords")  # This counts as read: the format is detected, whichever it is.
    channels = file.get("n_channels", file["input_channels"])
    if file["input_channels"] not in (None, channels):
        file.note(f"input_channels gives way to n_channels, which is {channels}.")
    size = file["dataset.image_size"]
    return {"source": source, "eval_source": held_out, "image_size": size, "channels": channels}


def _compute(file: _File) -> dict[str, Any]:
    """Translate the mesh. The axis that has the batch is `data`, and all others split weights."""
    shape = _pairs(file["mesh_shape"])
    layout = _pairs(file["layout"])
    if unknown := sorted(set(layout.values()) - shape.keys()):
        file.note(f"layout names {', '.join(unknown)}, which mesh_shape does not have.")
    mesh = {"data": 1, "fsdp": 1, "model": 1}
    for axis, size in shape.items():
        if not size.isdigit():
            raise UserError(f"mesh_shape in {file.url} should look like data:16,model:2.")
        mesh["data" if axis == layout.get("batch_dim", "data") else "model"] *= int(size)
    return {"mesh": mesh} if shape else {}


def _pairs(text: str) -> dict[str, str]:
    """Parse a text such as "data:16,model:2"."""
    entries = (entry.partition(":") for entry in re.split("[,;]", text))
    return {name.strip(): value.strip() for name, _, value in entries if name.strip()}


def _train(file: _File, default_warmup_steps: int) -> dict[str, Any]:
    """Translate the settings of training, which the VAE and the transformer share."""
    steps = file["train_steps"]
    eval_batch_size = file.get("eval_batch_size", file["train_batch_size"])
    optimizer = file["optimizer"].lower()
    train = {
        "steps": steps,
        "batch_size": file["train_batch_size"],
        "eval_batch_size": eval_batch_size,
        "checkpoint_every": file["steps_per_checkpoint"],
        "log_every": file["iterations"],
        "eval_every": file["steps_per_checkpoint"] if file["eval_steps"] else steps,
        "eval_samples": file["eval_steps"] * (eval_batch_size or 64) or None,
        "keep_checkpoints": max(2, file["max_checkpoints"]),
        "precision": "bf16" if True in (file["bf_16"], file["use_bf16"]) else "fp32",
        "activation_checkpointing": file["recompute_grad"],
        "lr": file["lr"],
        "decay": file["lr_decay"],
        "final_lr_fraction": 0.1,
        "warmup_steps": file.get("warmup_steps", default_warmup_steps),
        "weight_decay": file["weight_decay"],
        "clip_norm": file["gradient_clipping"],
        "optimizer": "adamw" if optimizer == "adam" else optimizer,
    }
    if file["lr_decay_end"] not in (None, steps):
        file.note("lr_decay_end has no effect: the rate falls until train_steps.")
    if optimizer == "adafactor":
        # Their epsilon is added to the squared gradients, and ours to the root of those.
        epsilon = abs(file["epsilon_1"]) ** 0.5
        return train | {"epsilon": epsilon, "min_weight_size": file["epsilon_2"]}
    return train | {"beta1": file["beta_1"], "beta2": file["beta_2"], "epsilon": file["epsilon"]}


def _vae(file: _File) -> dict[str, Any]:
    """Translate a VAE's model and training. DALLE-mtf's VAE has a Gumbel-softmax codebook."""
    width = file["hidden_dim"]
    stages = file.get("convblocks", [[3, width * 2**stage] for stage in range(file["num_layers"])])
    if not stages or not all(isinstance(stage, list) and len(stage) == 2 for stage in stages):
        raise UserError(f"convblocks in {file.url} should be a list of [layers, channels] pairs.")
    for key, value in {"hidden_dim": stages[0][1], "num_layers": len(stages)}.items():
        if file.get(key, value) != value:
            file.note(f"{key} gives way to convblocks, which makes it {value}.")
    model = {
        "stages": stages,
        "stack_factor": file["stack_factor"],
        "quantizer": "gumbel",
        "num_codes": file["num_tokens"],
        "code_dim": file.get("dim", stages[-1][1]),
        "hard": file["train_gumbel_hard"],
        "eval_hard": file["eval_gumbel_hard"],
        "temperature": file["temp"],
    }
    if steps := file["temp_anneal_steps"]:
        model |= {"anneal_steps": steps, "temperature_start": file["temp_start"]}
    file.get("predict_batch_size")  # This counts as read: a VAE predicts only in evaluation.
    if file["predict_steps"]:
        file.note("predict_steps has no effect on a VAE, whose reconstructions are always shown.")
    return {"model": model, "train": _train(file, default_warmup_steps=0)}


def _dalle(file: _File, num_image_tokens: int) -> dict[str, Any]:
    """Translate a transformer's model, text and training."""
    vocab_size = file["text_vocab_size"]
    text = {
        "tokenizer": file.get("tokenizer", _GPT2 if vocab_size in _GPT2_SIZES else None),
        "vocab_size": vocab_size,
        "max_tokens": file["text_seq_len"],
    }
    train = _train(file, default_warmup_steps=3000)
    if tokens := file["tokens_per_mb_per_replica"]:
        sequence_length = max(1, text["max_tokens"] + num_image_tokens)
        train["microbatch_size"] = max(1, tokens // sequence_length)
    if file["scale_type"] != "scale_by_depth":
        file.note("scale_type has no effect: first weights are always scaled by width and depth.")
    model = {
        "width": file["n_embd"],
        "num_layers": file["n_layers"],
        "num_heads": file["n_heads"],
        "embed_dropout": file["embed_dropout"],
        "attention_dropout": file["attention_dropout"],
        "residual_dropout": file["residual_dropout"],
    }
    return {"model": model, "text": text, "train": train}


def _without_unset(values: dict[str, Any]) -> dict[str, Any]:
    """Drop the settings that are None, at any depth."""
    return {
        name: _without_unset(value) if isinstance(value, dict) else value
        for name, value in values.items()
        if value is not None
    }
