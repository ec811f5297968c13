"""The convolutional VAE, and its quantizers."""

from .model import Vae as create

__all__ = ["create"]
