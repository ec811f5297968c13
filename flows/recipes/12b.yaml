# Twelve billion parameters at 256 px, on a v5p-64. It needs the data, a bucket and a project.
data:
  codec: jpeg
  image_size: 256
  shard_size: 8192 # Fewer files to list, for hundreds of millions of images.
vae:
  model: # 32 x 32 tokens of 8,192 codes
    stages: [[2, 128], [3, 256], [4, 512]]
    extra_decoder_layers: 1
    levels: [8, 8, 8, 4, 4]
    norm: true
  loss: {perceptual_weight: 0.3, adversarial_weight: 0.5}
  train: {steps: 100000, batch_size: 256, lr: 2.0e-4, warmup_steps: 1000, ema_decay: 0.999}
dalle:
  tasks: {text_to_image: 7, image_to_text: 1}
  model: {width: 4096, num_layers: 60, num_heads: 32, sandwich_norm: true, z_loss: 1.0e-4}
  text: {vocab_size: 16384, max_tokens: 128}
  train:
    steps: 200000
    batch_size: 1024
    lr: 2.0e-4
    warmup_steps: 5000
    weight_decay: 0.05
    activation_checkpointing: true
    log_every: 10
    eval_every: 5000
    checkpoint_minutes: 30
compute:
  target: tpu
  mesh: {model: 4}
  stall_minutes: 60 # The first compilation is long.
  tpu: {type: v5p-64, zone: us-east5-a}
