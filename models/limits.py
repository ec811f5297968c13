"""How much one request may ask for. This module imports nothing slow, so a refusal is quick."""

from .errors import ModelError

MAX_IMAGES_PER_QUERY = 100_000
MAX_PIXELS_PER_CALL = 2**31
"""A call returns all of its images at once, and Pillow needs 8 GiB for this many pixels."""


def check_count(name: str, count: int) -> None:
    """Raise unless one query may ask for this many images. `name` is that of the setting."""
    if count < 1:
        raise ModelError(f"{name} must be at least 1, not {count:,}.")
    if count > MAX_IMAGES_PER_QUERY:
        raise ModelError(
            f"{name} may be at most {MAX_IMAGES_PER_QUERY:,}, not {count:,}. For more images, ask "
            "again with another seed."
        )


def check_total(num_images: int, height: int, width: int) -> None:
    """Raise unless one call may return this many images of this size."""
    max_images = MAX_PIXELS_PER_CALL // (height * width)
    if num_images > max_images:
        raise ModelError(
            f"At most {max_images:,} images of {width} by {height} px can be held in memory at "
            f"once, not {num_images:,}. Ask for fewer at a time."
        )
