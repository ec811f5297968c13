"""The settings of a flow model, under `dalle.model`."""

from dataclasses import dataclass, field

from ...errors import ModelError
from ..common import BlocksConfig


@dataclass(frozen=True)
class FlowConfig(BlocksConfig):
    type: str = "flow"
    embed_dropout: float = field(default=0.0, metadata={"ge": 0, "lt": 1})
    """Dropout on the embeddings."""
    residual_dropout: float = field(default=0.0, metadata={"ge": 0, "lt": 1})
    """Dropout on each branch's output."""
    patch_size: int = field(default=1, metadata={"ge": 1})
    """Fold squares of this many pixels or codes each way into channels first."""
    stages: tuple[tuple[int, int], ...] = ()
    """[blocks, channels] for each convolutional level around the transformer. A level halves the
    side on the way in, and doubles it on the way out."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "stages", tuple(map(tuple, self.stages)))  # JSON has lists.
        if any(min(stage) < 1 for stage in self.stages):
            raise ModelError("stages needs [blocks, channels] pairs, both positive")

    @property
    def has_dropout(self) -> bool:
        return bool(self.embed_dropout or self.residual_dropout)
