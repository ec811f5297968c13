"""The convolutional VAE, and its quantizers."""
