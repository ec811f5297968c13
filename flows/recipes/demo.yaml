# Coloured shapes that Tessera draws itself, in a few minutes on two cores.
#
# Few tokens and a narrow, deep transformer are best at combining a colour and a shape that no
# caption had together. A lower temperature favours the white ground, so that shapes start late and
# are cut off.
data:
  source: demo:free-shapes
  image_size: 48
  eval_fraction: 0.05
vae:
  model: # 6 x 6 tokens of 625 codes
    {stages: [[1, 32], [2, 64]], stack_factor: 2, levels: [5, 5, 5, 5], norm: true}
  train: &train
    steps: 2000
    batch_size: 16
    optimizer: muon
    lr: 1.0e-2
    warmup_steps: 50
    decay: late
    final_lr_fraction: 0
    eval_every: 1000
    checkpoint_every: 1000
dalle:
  model: {width: 64, num_layers: 6, num_heads: 2, caption_modulation: true}
  text: {max_tokens: 16}
  train: {<<: *train, steps: 3000, lr: 2.0e-2, weight_decay: 0.05}
sampling: {guidance: 1.5, temperature: 0.9}
evaluate:
  prompts:
    [a red circle, an orange triangle, a yellow cross, a green diamond, a blue square]
