"""Text: tokenizers, and the pretrained encoders that turn captions into states and embeddings."""
