"""Text latents and embeddings from pretrained encoders, computed a shard at a time."""
