"""The settings of a transformer, under `dalle.model`."""

from dataclasses import dataclass, field

from ..common import BlocksConfig


@dataclass(frozen=True)
class TransformerConfig(BlocksConfig):
    embed_dropout: float = field(default=0.0, metadata={"ge": 0, "lt": 1})
    """Dropout on the embeddings."""
    attention_dropout: float = field(default=0.0, metadata={"ge": 0, "lt": 1})
    """Dropout on the attention weights, with one mask for all heads."""
    residual_dropout: float = field(default=0.0, metadata={"ge": 0, "lt": 1})
    """Dropout on each branch's output."""
    sandwich_norm: bool = False
    """Normalise each branch's output as well as its input, for stability at scale."""
    z_loss: float = field(default=0.0, metadata={"ge": 0})
    """The weight of the squared log-normaliser of the logits, which keeps them small."""
    split_codes: bool = False
    """Predict each FSQ code in two halves, which makes many codes cheap for a small model."""
    caption_modulation: bool = False
    """Let the sum of a caption's words scale and shift every block as it draws. Words then combine
    in ways that no caption had."""
    condition_norm: bool = False
    """Normalise what is read from a blurred image or an edge map, and add none of it at first.
    Fine-tuning switches this on when it gives a model its first such task."""

    @property
    def has_dropout(self) -> bool:
        return bool(self.embed_dropout or self.attention_dropout or self.residual_dropout)
