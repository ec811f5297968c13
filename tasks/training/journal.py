"""Where the training loop reports its progress, curves and previews."""

from collections.abc import Sequence
from typing import Any

from PIL import Image


class Journal:
    """This base class keeps nothing, which suits benchmarks and every host but the first."""

    def progress(self, done: int, total: int | None) -> None: ...

    def curves(self, points: Sequence[dict[str, Any]]) -> None: ...

    def image(self, name: str, image: Image.Image) -> None: ...

    def close(self) -> None: ...
