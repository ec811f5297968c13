# Any data at 32 px, in about ten minutes on two recent cores.
# The figures below compare one change at about equal time. Distances are on the features of the
# classifier in benchmarks.quality.
data:
  image_size: 32
vae:
  # The loss is squared error alone. In 70 s on CIFAR-10, a perceptual or an adversarial loss raised
  # the reconstructions' Fréchet distance from 381 to 413.
  model: # 8 x 8 tokens of 15,625 codes, which give 1.5 dB more on CIFAR-10 than 1,000 codes do
    stages: [[3, 48]]
    stack_factor: 2
    levels: [5, 5, 5, 5, 5, 5]
  min_code_usage: 0.01 # Plain images need few of so many.
  train: &train
    steps: 3000
    epochs: 50 # The shorter length holds, so a small dataset is done sooner.
    batch_size: 32
    optimizer: muon # The VAE gains 0.15 dB over AdamW.
    lr: 1.0e-2
    warmup_steps: 50
    decay: late # Holding the rate gives a slightly lower loss.
    final_lr_fraction: 0
    precision: fast
    eval_every: 1000
    checkpoint_every: 1000
dalle:
  tasks: {text_to_image: 1, image_to_text: 1}
  captioning_weight: 1 # On CIFAR-10, 74% of samples fit their prompt, against 52% with a weight of 4.
  # On Fashion-MNIST, caption_modulation lowers the distance from 36.5 to 28.3. There is no noisy
  # context (58.7 against 36.5), no loss on the next code's vector (28.4 against 26.5) and no
  # alignment with a ResNet's features (27.6 against 26.5), since each raised it.
  model: {width: 96, num_layers: 3, num_heads: 3, split_codes: true, caption_modulation: true}
  text: {vocab_size: 2048, max_tokens: 32}
  train: {<<: *train, steps: 3500, epochs: 12, lr: 8.0e-3, precision: auto}
# Guidance is constant. Raising it from 1 to 6 over the image lowers the distance from 26.5 to 16.6,
# but then only 85% of samples fit their prompt, against 96%.
sampling: {guidance: 4}
