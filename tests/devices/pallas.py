"""torch-xla's real flash attention wrapper on virtual devices, where its kernels cannot run.

The wrapper splits its arguments over the mesh, and jax lowers each Pallas kernel for a TPU, so a
shape that either refuses fails here too. Only the lowered kernel is replaced by plain arithmetic.
"""

import math
import os
import sys

import torch


def attach():
    """Call this before the backend is made."""
    os.environ.update(JAX_PLATFORMS="cpu", PJRT_DEVICE="CPU", TF_CPP_MIN_LOG_LEVEL="2")
    import jax
    import torch_xla
    from torch_xla.experimental import custom_kernel

    from infra.devices.backends.xla import flash

    lowered = set()

    def trace_pallas(kernel, *args, static_argnums=None, static_argnames=None, use_cache, **kwargs):
        shape_of = custom_kernel.to_jax_shape_dtype_struct
        args = tuple(shape_of(each) if torch.is_tensor(each) else each for each in args)
        if (kernel, args) not in lowered:
            jitted = jax.jit(kernel, static_argnums=static_argnums, static_argnames=static_argnames)
            jitted.trace(*args, **kwargs).lower(lowering_platforms=("tpu",))
            lowered.add((kernel, args))
        return (kernel.__name__, kwargs.get("sm_scale") or args[7]), None

    custom_kernel.trace_pallas = trace_pallas
    torch_xla._XLAC._xla_tpu_custom_call = _run
    flash.is_available = lambda: True


def _run(args, payload, shapes, dtypes):
    name, scale = payload
    query, key, value, *rest = (each.float() for each in args)
    with torch.autocast("xla", enabled=False):
        places = torch.arange(key.shape[2], device=key.device)
        scores = (query @ key.mT * scale).masked_fill(places > places[:, None], -math.inf)
        if name == "_flash_attention_impl":
            top = scores.amax(-1, keepdim=True)
            total = (scores - top).exp().sum(-1, keepdim=True)
            found = [(scores - top).exp() / total @ value, total, top]
        else:
            total, top, upstream, inner = rest
            weights = (scores - top[..., :1]).exp() / total[..., :1]
            slopes = weights * (upstream @ value.mT - inner[..., :1]) * scale
            found = [slopes.mT @ query, weights.mT @ upstream]
            found = [slopes @ key] if name.endswith("dq") else found
    outputs = zip(found, shapes, dtypes, strict=False)  # Inference asks for the first alone.
    return [each.expand(*shape).to(dtype) for each, shape, dtype in outputs]


if __name__ == "__main__":  # As `python -m tasks.jobs JOB_URL`.
    from tasks.jobs.__main__ import main

    attach()
    sys.exit(main(sys.argv[1]))
