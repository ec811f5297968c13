# Seconds of training, to see that every stage runs. The model learns next to nothing.
data:
  source: demo:shapes
  image_size: 32
  eval_fraction: 0.05
  shard_size: 256 # More than one shard, so that workers are tried too.
vae:
  min_code_usage: 0.01 # So short a run has yet to spread over its codes.
  model: {stages: [[1, 16], [2, 32]], stack_factor: 2, levels: [5, 5, 5]}
  train: {steps: 160, batch_size: 16, lr: 3.0e-3, log_every: 10, eval_samples: 32}
dalle:
  model: {width: 64, num_layers: 2, num_heads: 4}
  text: {vocab_size: 512, max_tokens: 32}
  train: {steps: 40, batch_size: 16, lr: 3.0e-3, log_every: 10, eval_samples: 32}
evaluate: {samples_per_prompt: 4, max_samples: 128}
promote: {allow_junk: true, min_caption_gain: null} # It has yet to use its captions.
