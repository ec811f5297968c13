# LoRA on a published pipeline of diffusers, on one GPU. Set dalle.init=hf:NAME for another of its
# four families. The size, the buckets, the adapted layers, the noise levels and the sampling
# settings are that family's. For nightly retraining, set dalle.init=champion, and name the base in
# dalle.retrain.start.
data:
  codec: lossless
  shard_size: 256
vae:
  train: {batch_size: 8, eval_batch_size: 1} # It is only assessed.
dalle:
  init: &base hf:black-forest-labs/FLUX.2-klein-base-4B
  retrain: {start: *base}
  model: {type: klein} # The base decides. This only offers the settings that all four have.
  lora: {rank: 16, checkpoints: 6}
  train:
    steps: 1500
    epochs: 50 # The shorter length holds, so a small dataset is done sooner.
    batch_size: 2
    lr: 1.0e-4
    beta2: 0.999
    warmup_steps: 50
    decay: late
    weight_decay: 0
    precision: fast
    activation_checkpointing: auto
    log_every: 10
    eval_every: 500
    eval_samples: 64
    checkpoint_every: 250
# An image takes a hundred passes through the denoiser, so few are drawn.
evaluate:
  num_prompts: 4
  preview_samples: 1
  samples_per_prompt: 2
  batch_size: 1
  max_samples: 256
  task_samples: 8
  scored_samples: 64
