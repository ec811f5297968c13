"""Perceptual and adversarial losses, and the networks behind them. Only training has these."""

from .model import PerceptualTokenizer

__all__ = ["PerceptualTokenizer"]
