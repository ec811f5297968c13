# Flow matching on the pixels of any data at 32 px, in minutes on a laptop.
data:
  image_size: 32
vae:
  model: {type: pixels}
dalle:
  model: # Convolutions at 16 x 16 and 8 x 8, around a transformer at 4 x 4
    type: flow
    patch_size: 2
    stages: [[1, 32], [1, 64]]
    width: 96
    mlp_width: 192
    num_layers: 2
    num_heads: 3
  text: {vocab_size: 2048, max_tokens: 32}
  train:
    steps: 2400
    epochs: 100 # The shorter length holds, so a small dataset is done sooner.
    batch_size: 32
    optimizer: muon
    lr: 1.0e-2
    warmup_steps: 50
    decay: late
    final_lr_fraction: 0
    precision: fast
    eval_every: 1000
    checkpoint_every: 1000
sampling: {guidance: 2}
