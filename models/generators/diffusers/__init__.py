"""The families that are published as pipelines of `diffusers`.

Each is one module with a `PipelineFamily`, which says how it reads a prompt, calls its denoiser and
sets its noise levels. `traits.py` lists all that it has to say. They share the rest: the model,
the sampler, the prompts and the adapters.
"""
