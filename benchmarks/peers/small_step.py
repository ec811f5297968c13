"""Times steps of `small`'s transformer, in whichever Tessera is in the working folder.

It prints the steps a second for each line that it is sent. With the argument `first`, it uses the
names that the first release had, and that release's recipe, which has no caption modulation.
"""

import importlib
import sys
import time
from pathlib import Path

import numpy as np
import torch

_STEPS, _BATCH_SIZE, _TEXT_SIZE, _LR = 30, 32, 290, 8e-3
_TASKS = ("text_to_image", "image_to_text")
_PLACES = {
    "now": (
        "infra.devices.backends",
        "infra.runtime.memory",
        "models.generators.transformer.model",
    ),
    "first": ("infra.backends", "infra.memory", "models.transformer"),
}
_SAME = ("models.config", "models.sequences", "tasks.training.config", "tasks.training.state")


def main(release: str, modulates: bool) -> None:
    sys.path.insert(0, str(Path.cwd()))
    names = (*_PLACES[release], *_SAME, "tasks.training.step")
    backends, memory, models, shapes, sequences, training, states, steps = map(
        importlib.import_module, names
    )
    memory.tune_for_compute()
    options = {"split_codes": True} | ({"caption_modulation": True} if modulates else {})
    vocabulary = sequences.Vocabulary(_TEXT_SIZE, 5**6, 8, (5,) * 6)
    with torch.device("meta"):
        model = models.Transformer(shapes.TransformerConfig(96, 3, 3, **options), vocabulary)
    backend = backends.Backend.on("cpu")
    config = training.TrainConfig(batch_size=_BATCH_SIZE, optimizer="muon")
    state, uniforms = states.TrainState.allocate(model, config, backend), np.random.default_rng(0)
    states.initialise(model, 0, backend)
    own = release == "now" and steps.TrainStep(state, config, backend, 0)

    def step() -> None:
        texts = [uniforms.integers(_TEXT_SIZE, size=5 + n % 3).tolist() for n in range(_BATCH_SIZE)]
        codes = uniforms.integers(5**6, size=(_BATCH_SIZE, 64))
        rows = [sequences.Example(_TASKS[n % 2], t, codes[n], 1.0) for n, t in enumerate(texts)]
        batch = [(sequences.build_sequences(rows, vocabulary),)]
        if own:
            own(batch, _LR)
        else:
            steps.train_step(state, batch, _LR, config, backend, 0)

    for _ in sys.stdin:
        step()
        started = time.perf_counter()
        for _ in range(_STEPS):
            step()
        print(_STEPS / (time.perf_counter() - started), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], "modulates" in sys.argv[2:])
