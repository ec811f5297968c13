# Photographs at 64 px, from nothing, in under an hour on any machine.
data:
  image_size: 64
vae:
  model: # 16 x 16 tokens of 15,625 codes
    stages: [[1, 32], [3, 64]]
    extra_decoder_layers: 1
    levels: [5, 5, 5, 5, 5, 5]
    norm: true
  min_code_usage: 0.01
  loss: {perceptual_weight: 0.3, adversarial_weight: 0.5, enlarge: 2}
  train: &train
    steps: 8000
    hours: 0.22 # The shorter length holds, so a fast machine is done sooner.
    batch_size: 8
    optimizer: muon
    lr: 4.0e-3
    warmup_steps: 50
    decay: late
    final_lr_fraction: 0
    precision: fast
    ema_decay: 0.995
    eval_every: 1000
    checkpoint_every: 1000
dalle:
  model: # Convolutions at 16 x 16 and 8 x 8, around a transformer at 4 x 4
    type: flow
    stages: [[1, 64], [2, 96]]
    width: 192
    mlp_width: 384
    num_layers: 2
    num_heads: 3
  text: {vocab_size: 2048, max_tokens: 32}
  train: {<<: *train, steps: 16000, hours: 0.6, batch_size: 32, lr: 8.0e-3}
sampling: {guidance: 5, steps: 8}
