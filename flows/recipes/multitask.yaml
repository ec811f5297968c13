# `small` with every task, in about half an hour on two cores.
recipe: small
vae:
  train: {steps: 8000, epochs: 100}
dalle:
  tasks: {text_to_image: 3, image_to_text: 2, super_resolution: 2, edges_to_image: 2}
  model: {width: 128, num_layers: 3, num_heads: 4}
  train: {steps: 11000, epochs: 30, lr: 3.0e-3}
