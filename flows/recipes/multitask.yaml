# Any data at 32 px with every task, on a laptop.
data:
  image_size: 32
vae:
  model: {stages: [[2, 64]], stack_factor: 2} # 8 x 8 tokens of 1,000 codes
  train: &train
    steps: 4000
    epochs: 100 # The shorter length holds, so a small dataset is done sooner.
    batch_size: 16
    lr: 3.0e-3
    warmup_steps: 50
    decay: linear
    final_lr_fraction: 0
    eval_every: 1000
    checkpoint_every: 1000
dalle:
  tasks: {text_to_image: 1, image_to_text: 1, super_resolution: 1, edges_to_image: 1}
  model: {width: 96, num_layers: 3, num_heads: 3}
  text: {vocab_size: 2048, max_tokens: 32}
  train: {<<: *train, optimizer: muon, steps: 5500, epochs: 30, lr: 4.0e-3}
sampling: {guidance: 4, temperature: 0.9}
