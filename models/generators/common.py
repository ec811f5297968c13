"""What the families that Tessera trains from nothing share: settings, and a table of text ids."""

import enum
import math
from dataclasses import dataclass, field

from ..config import TABLE_MULTIPLE, GeneratorConfig
from ..errors import ModelError
from ..spec import ModelSpec

_NUM_CONTROLS = 16  # Spare ones let a later task be added to an existing model.


@dataclass(frozen=True)
class BlocksConfig(GeneratorConfig):
    """The size of a stack of transformer blocks."""

    width: int = field(default=512, metadata={"ge": 8})
    """The width of the residual stream."""
    num_layers: int = field(default=8, metadata={"ge": 1})
    """The number of blocks."""
    num_heads: int = field(default=8, metadata={"ge": 1})
    """Attention heads. `width / num_heads` must be even and at least 8; 128 suits TPUs."""
    mlp_width: int | None = field(default=None, metadata={"ge": 1})
    """The SwiGLU MLP's inner width; by default 8/3 of `width`, rounded up to 64."""

    def __post_init__(self) -> None:
        if self.width % (2 * self.num_heads) or self.head_dim < 8:
            raise ModelError(
                f"width {self.width} does not split into {self.num_heads} heads of an even size "
                "of at least 8; change width or num_heads"
            )

    @property
    def head_dim(self) -> int:
        return self.width // self.num_heads

    @property
    def inner_width(self) -> int:
        return self.mlp_width or math.ceil(self.width * 8 / 3 / 64) * 64

    @property
    def block_parameters(self) -> int:
        """The weights of attention and the MLP, in all the blocks."""
        return self.num_layers * self.width * (4 * self.width + 3 * self.inner_width)


class Control(enum.IntEnum):
    """Tokens that mark the parts of a sequence. Their ids follow those of the text."""

    END = 0
    START = 1
    IMAGE = 2
    TEXT = 3
    SHARPER = 4
    TRACED = 5
    STATE = 6
    """Holds the slot of one of a frozen text encoder's states."""

    def id_in(self, spec: ModelSpec) -> int:
        return spec.text_size + self


def text_table_size(spec: ModelSpec) -> int:
    """Return the rows of the embedding that text ids and controls take."""
    return padded(spec.text_size + _NUM_CONTROLS)


def padded(size: int) -> int:
    return size + -size % TABLE_MULTIPLE
