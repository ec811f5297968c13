"""The encode stage: every image becomes the autoencoder's latents, once."""
