# LoRA for one subject or style, from 3 to 50 images that need no captions. Set data.trigger to the
# words that will call it up, such as "sks dog".
recipe: lora
compute:
  mesh: {data: 1, fsdp: 1} # A batch of one image cannot be split among GPUs.
dalle:
  every_image: true
  train:
    # The length follows the number of images. It errs on the long side, since the best checkpoint
    # is chosen afterwards.
    epochs: 200
    steps: 3000
    batch_size: 1
    lr: 2.0e-4
    warmup_steps: 20
    decay: constant # Or only the last checkpoint would have had its rate lowered.
