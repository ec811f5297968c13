"""The features are logits over a learned codebook, relaxed by Gumbel-softmax."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ....config import VaeConfig
from ....layers import Embedding
from . import Quantizer


class Gumbel(Quantizer):
    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        self.config = config
        self.input_dim = config.num_codes
        self.output_dim = config.code_dim
        self.codebook = Embedding(config.num_codes, config.code_dim)

    def forward(self, features: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor | float]:
        logits = features.movedim(1, -1).float()
        noisy = logits
        if self.training:
            uniform = torch.rand_like(logits).clamp(1e-10, 1 - 1e-7)
            noisy = logits - (-uniform.log()).log()
        weights = (noisy / temperature).softmax(-1)
        if self.config.hard if self.training else self.config.eval_hard:
            choice = torch.zeros_like(weights).scatter(-1, noisy.argmax(-1, keepdim=True), 1.0)
            weights = choice + (weights - weights.detach())  # Gradients pass straight through.
        vectors = (weights @ self.codebook.weight).movedim(-1, 1)
        if not self.config.kl_weight:
            return vectors, 0.0
        log_p = F.log_softmax(logits, -1)
        divergence = (log_p.exp() * log_p).sum(-1).mean((1, 2)) + math.log(self.input_dim)
        return vectors, self.config.kl_weight * divergence

    def codes(self, features: Tensor) -> Tensor:
        return features.argmax(1)

    def vectors(self, codes: Tensor) -> Tensor:
        return self.codebook(codes).movedim(-1, 1)


create = Gumbel
