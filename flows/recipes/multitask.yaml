# `small` with every task, in about a quarter of an hour on two cores.
recipe: small
vae:
  train: {steps: 4000, epochs: 100}
dalle:
  tasks: {text_to_image: 1, image_to_text: 1, super_resolution: 1, edges_to_image: 1}
  train: {steps: 5500, epochs: 30}
