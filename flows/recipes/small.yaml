# Any data at 32 px, in minutes on a laptop.
data:
  image_size: 32
vae:
  # The loss is squared error alone, since perceptual and adversarial losses pay only in long runs.
  model: # 8 x 8 tokens of 15,625 codes. So many codes keep more detail in so few tokens.
    stages: [[3, 48]]
    stack_factor: 2
    levels: [5, 5, 5, 5, 5, 5]
  min_code_usage: 0.01 # Plain images need few of so many.
  train: &train
    steps: 3000
    epochs: 50 # The shorter length holds, so a small dataset is done sooner.
    batch_size: 32
    optimizer: muon
    lr: 1.0e-2
    warmup_steps: 50
    decay: late
    final_lr_fraction: 0
    precision: fast
    eval_every: 1000
    checkpoint_every: 1000
dalle:
  tasks: {text_to_image: 1, image_to_text: 1}
  captioning_weight: 1 # With more, so small a model follows its prompts less well.
  # caption_modulation makes the samples both more lifelike and truer to their prompts.
  model: {width: 96, num_layers: 3, num_heads: 3, split_codes: true, caption_modulation: true}
  text: {vocab_size: 2048, max_tokens: 32}
  train: {<<: *train, steps: 3500, epochs: 12, lr: 8.0e-3, precision: auto}
# Guidance is constant, since with a weaker start fewer samples fit their prompt.
sampling: {guidance: 4}
