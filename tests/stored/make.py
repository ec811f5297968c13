"""`python -m tests.stored.make NAME [OPTIONS]` keeps a tiny workspace as NAME.zip, for later code.

Add one whenever what is stored changes. Never make an old one again. If NAME ends in "flow", it
holds a flow model on pixels, and its source too.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from tasks import load_bundle
from tasks.demo import shapes
from tests.stored.make_home import PROMPT
from tests.support import tessera, tessera_json

CONFIG = {
    "name": "kept",
    "storage": "workspace/storage",
    "data": {"source": "pictures", "image_size": 8, "eval_fraction": 0.2, "codec": "jpeg"},
    "vae": {
        "model": {"stages": [[1, 8]], "levels": [3, 3, 3]},
        "train": {"steps": 40, "batch_size": 8, "lr": 0.01},
    },
    "dalle": {
        "model": {
            "width": 16,
            "num_layers": 1,
            "num_heads": 2,
            "split_codes": True,
            "caption_modulation": True,
        },
        "train": {"steps": 20, "batch_size": 8, "lr": 0.01, "optimizer": "muon"},
    },
    "evaluate": {"prompts": [PROMPT], "samples_per_prompt": 1},
}
FLOW = {
    "vae": {"model": {"type": "pixels"}},
    "dalle": {
        "model": {"type": "flow", "width": 16, "num_layers": 1, "num_heads": 2, "patch_size": 2},
        "train": {"steps": 20, "batch_size": 8, "lr": 0.01},
    },
}


def main(out, *options):
    is_flow = out.endswith("flow")
    Path("pictures").mkdir()
    for number, pair in enumerate(shapes.TRAINED[:12]):
        Image.fromarray(shapes.draw(*pair, 24, 24, 14)).save(f"pictures/{number}.png")
        Path(f"pictures/{number}.txt").write_text(shapes.caption(*pair))
    Path("kept.yaml").write_text(json.dumps(CONFIG | FLOW if is_flow else CONFIG))
    env = {"TESSERA_HOME": "home"}
    result = tessera_json("run", "kept.yaml", *options, env=env)
    tessera("models", "export", result["model"], "workspace/bundle", env=env)
    np.save("workspace/drawn.npy", np.stack(load_bundle("workspace/bundle").generate(PROMPT, 4)))
    if is_flow:
        shutil.copytree("pictures", "workspace/pictures")
        shutil.copy("kept.yaml", "workspace")
    shutil.make_archive(out, "zip", "workspace")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        place = str(Path(__file__).absolute().with_name(sys.argv[1]))
        os.chdir(folder)
        main(place, *sys.argv[2:])
