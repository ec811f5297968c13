# Any data at 256 px, on one GPU. The microbatch is chosen to fit its memory.
# To skip training the VAE, reuse a published one with as many tokens:
#   --set vae.reuse=hf:amused/amused-256#vqvae
data:
  codec: jpeg
  image_size: 256
vae:
  model: # 16 x 16 tokens of 4,096 codes
    stages: [[1, 64], [2, 128], [2, 256], [3, 256]]
    extra_decoder_layers: 1
    levels: [8, 8, 8, 8]
    norm: true
  loss: {perceptual_weight: 0.3, adversarial_weight: 0.5}
  train: {steps: 50000, batch_size: 32, lr: 3.0e-4, warmup_steps: 500, ema_decay: 0.999}
dalle:
  tasks: {text_to_image: 3, image_to_text: 1}
  model: {width: 768, num_layers: 12, num_heads: 12}
  text: {vocab_size: 8192, max_tokens: 64}
  train: {steps: 100000, batch_size: 128, lr: 6.0e-4, warmup_steps: 2000, weight_decay: 0.05}
