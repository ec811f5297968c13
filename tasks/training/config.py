"""Settings of the training loop."""

from dataclasses import dataclass, field
from typing import Literal

from tasks.artifacts.keys import UNKEYED, keyed_with

LENGTHS = ("steps", "epochs", "hours")


@dataclass(frozen=True)
class TrainConfig:
    steps: int | None = field(default=None, metadata={"ge": 1})
    """Length in steps. Of several lengths the shortest holds; with none, 10,000 steps."""
    epochs: float | None = field(default=None, metadata={"gt": 0})
    """Length in passes over the training data."""
    hours: float | None = field(default=None, metadata={"gt": 0})
    """Length in hours of training, summed over restarts. The result depends on the machine."""
    batch_size: int = field(default=64, metadata={"ge": 1})
    """Samples in a step, over all devices."""
    microbatch_size: int | None = field(default=None, metadata={"ge": 1} | UNKEYED)
    """Samples that a device takes at once; by default as many as fit. Gradients accumulate."""
    lr: float = field(default=3e-4, metadata={"gt": 0})
    """The peak learning rate."""
    warmup_steps: int = field(default=200, metadata={"ge": 0})
    """Steps over which the rate rises from zero, but never more than a fifth of the run."""
    decay: Literal["cosine", "linear", "late", "constant"] = "cosine"
    """How the rate falls over the run. `late` holds it, then falls linearly over the last 40%."""
    final_lr_fraction: float = field(default=0.1, metadata={"ge": 0, "le": 1})
    """The last learning rate, as a share of `lr`."""
    optimizer: Literal["adamw", "muon", "adafactor"] = "adamw"
    """`muon` learns more from each step, and takes a higher `lr` well. `adafactor` keeps almost
    no state, has no betas, and takes `lr` as a share of each weight's size: try 0.01."""
    beta1: float = field(default=0.9, metadata={"ge": 0, "lt": 1})
    """The decay of the gradient's running mean."""
    beta2: float = field(default=0.95, metadata={"ge": 0, "lt": 1})
    """The decay of the squared gradient's running mean."""
    epsilon: float = field(default=1e-8, metadata={"gt": 0})
    """Added to the update's denominator."""
    min_weight_size: float = field(default=1e-3, metadata={"gt": 0})
    """Adafactor: a smaller weight moves as if it had this size."""
    weight_decay: float = field(default=0.01, metadata={"ge": 0})
    """Decoupled weight decay. Norms and biases have none."""
    clip_norm: float | None = field(default=1.0, metadata={"gt": 0})
    """The limit on the whole gradient's norm."""
    ema_decay: float | None = field(default=None, metadata={"gt": 0, "lt": 1})
    """Evaluate and keep an exponential moving average of the weights, such as with 0.999."""
    patience: int | None = field(default=None, metadata={"ge": 1})
    """Keep the weights with the lowest held-out loss, and stop once this many evaluations in a
    row have not lowered it."""
    precision: Literal["auto", "fast", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 on accelerators, and fp16 with loss scaling on older GPUs. On a CPU it is
    fp32, or bf16 if the CPU has that and a generator is over 80 wide, or a VAE over 384. `fast`
    takes bf16 there at any width. On CPUs, a resumed run keeps its choice."""
    activation_checkpointing: bool | Literal["auto"] = field(default=False, metadata=UNKEYED)
    """Recompute activations in the backward pass: less memory, about a third more work. `auto`
    does so if the model would not fit otherwise, and in a pipeline's transformer only in as many
    blocks as it must."""
    recomputed_share: float = field(default=1.0, metadata={"gt": 0, "le": 1} | UNKEYED)
    """With `activation_checkpointing: true`, the share of the blocks that are recomputed."""
    frozen_weights: Literal["auto", "full", "fp8", "nf4"] = "auto"
    """How a pipeline's base is held under LoRA: in the precision of training, in 8 bits, or in 4.
    `auto` takes the least lossy that fits."""
    max_skipped_steps: int = field(default=10, metadata={"ge": 0, "lt": 100} | UNKEYED)
    """Stop if more of the last 100 steps than this were skipped as not finite."""
    log_every: int = field(default=50, metadata={"ge": 1} | UNKEYED)
    """Steps between points on the curves. The host waits for the device only then."""
    eval_every: int = field(default=1000, metadata={"ge": 1} | keyed_with("patience"))
    """Steps between held-out losses and preview images."""
    eval_samples: int = field(default=512, metadata={"ge": 1} | keyed_with("patience"))
    """Held-out samples behind each of those losses."""
    eval_batch_size: int | None = field(default=None, metadata={"ge": 1} | UNKEYED)
    """Held-out samples taken at once, over all devices. By default, as in training."""
    checkpoint_every: int = field(default=5000, metadata={"ge": 1} | UNKEYED)
    """Steps between checkpoints."""
    checkpoint_minutes: float = field(default=10.0, metadata={"gt": 0} | UNKEYED)
    """Also save when the last checkpoint is this old."""
    keep_checkpoints: int = field(default=2, metadata={"ge": 2} | UNKEYED)
    """How many to keep. With two, a damaged one is no disaster."""
