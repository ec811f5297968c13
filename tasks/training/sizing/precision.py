"""What `auto` and `fast` mean where that depends on the model: on a CPU, and on an older GPU."""

from infra import storage
from infra.devices.backends import base
from infra.errors import UserError
from models.interfaces import Generator, Trainable

# In bfloat16, a transformer's step takes 0.6 of the time at width 512 and 0.8 at width 96. In a
# narrower one, converting each activation costs about what the products save.
_LEAST_GENERATOR_WIDTH = 80
_LEAST_AUTOENCODER_WIDTH = 384
_FILE = "precision"


def best_on_this_cpu(model: Trainable, wanted: str) -> str:
    """Resolve `auto` or `fast`. A model's width is the mean of its matrices' shorter sides."""
    weights = [each for block in model.blocks() for each in block.parameters() if each.ndim > 1]
    widths = sum(w.numel() * min(len(w), w.numel() // len(w)) for w in weights)
    least = _LEAST_GENERATOR_WIDTH if isinstance(model, Generator) else _LEAST_AUTOENCODER_WIDTH
    is_wide = widths > least * sum(w.numel() for w in weights)
    return "bf16" if base.cpu_has_bfloat16() and (wanted == "fast" or is_wide) else "fp32"


def can_use_fp16(model: Trainable, wanted: str) -> bool:
    """Tell whether a model is safe in fp16, and refuse one that is not if fp16 was asked for."""
    if not (isinstance(model, Generator) and model.spec.family.overflows_in_fp16):
        return True
    if wanted == "fp16":
        raise UserError(
            f"A {model.spec.family.noun} overflows in fp16, and would draw black images. Set "
            "dalle.train.precision=auto, which is bf16 on a GPU that has it and fp32 on others."
        )
    return False


def keep_choice(job_folder: str, best: str, wanted: str) -> str:
    """Return the precision that a job began in, so that another processor goes on in it."""
    url = storage.join(job_folder, _FILE)
    if (kept := storage.read_if_there(url)) is not None:
        return kept.decode()
    # Checkpoints that were stored without a choice were trained when `auto` meant float32.
    if wanted == "auto" and storage.list_names(storage.join(job_folder, "checkpoints")):
        best = "fp32"
    storage.write_bytes(url, best.encode())
    return best
