# Photographs of any shape at 256 px, from nothing, on the latents of a published autoencoder. It is
# for one GPU, and needs the `finetune` extra. On a CPU, add --set data.image_size=128.
# The model suits thousands of images and an hour. With far more of both, widen it and train longer.
data:
  image_size: 256
  fit: bucket
vae:
  reuse: hf:stabilityai/sd-vae-ft-mse # 4 channels for every 8 x 8 pixels
  train: {batch_size: 8} # It is only assessed.
dalle:
  # Convolutions at the latents' full and half size, around a transformer at a quarter. They learn
  # textures from far fewer examples than attention between patches needs.
  model:
    type: flow
    stages: [[1, 80], [2, 96]]
    width: 128
    mlp_width: 256
    num_layers: 2
    num_heads: 4
  text: {vocab_size: 2048, max_tokens: 32}
  train:
    steps: 60000
    epochs: 1000
    hours: 0.75 # The shortest length holds, so a GPU or a small dataset may be done sooner.
    batch_size: 64 # Muon's work for a step is the same at any size, and is felt on a CPU.
    optimizer: muon
    lr: 1.2e-2
    warmup_steps: 50
    decay: late
    final_lr_fraction: 0
    precision: fast
    eval_every: 5000 # Decoding one image of a preview costs as much as several steps.
sampling: {guidance: 3, steps: 8}
evaluate: {samples_per_prompt: 4, batch_size: 16, task_samples: 16} # These are all decoded too.
