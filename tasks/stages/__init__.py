"""The stages. Each is a module, or a folder with its `config`, Prefect `task` and host's `job`."""

from typing import Literal, get_args

Stage = Literal[
    "shard", "curate", "train_vae", "encode", "train_dalle", "choose", "evaluate", "register"
]
STAGES: tuple[Stage, ...] = get_args(Stage)
"""Those of the pipeline, in order."""
