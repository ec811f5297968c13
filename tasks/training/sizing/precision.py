"""What `auto` and `fast` mean on a CPU, where it depends on the processor and on the model."""

from infra import storage
from infra.devices.backends import base
from models.interfaces import Trainable

# In bfloat16, a step at width 512 takes half the time, and one at width 96 takes longer, since
# converting each activation then costs more than its products save.
_LEAST_WIDTH = 384
_FILE = "precision"


def best_on_this_cpu(model: Trainable, wanted: str) -> str:
    weights = [each for block in model.blocks() for each in block.parameters() if each.ndim > 1]
    widths = sum(w.numel() * min(len(w), w.numel() // len(w)) for w in weights)
    is_wide = widths > _LEAST_WIDTH * sum(w.numel() for w in weights)
    return "bf16" if base.cpu_has_bfloat16() and (wanted == "fast" or is_wide) else "fp32"


def keep_choice(job_folder: str, best: str, wanted: str) -> str:
    """The precision that a job began in, so that on another processor it goes on as it was."""
    url = storage.join(job_folder, _FILE)
    if (kept := storage.read_if_there(url)) is not None:
        return kept.decode()
    # Checkpoints without a choice are the first release's, whose `auto` was float32.
    if wanted == "auto" and storage.list_names(storage.join(job_folder, "checkpoints")):
        best = "fp32"
    storage.write_bytes(url, best.encode())
    return best
