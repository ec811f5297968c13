"""The settings of the curate stage."""

import re
from dataclasses import dataclass, field, replace

from infra.errors import UserError
from tasks.artifacts.keys import UNKEYED
from tasks.data.config import CaptionMode, DataConfig

DEFAULT_CAPTIONER = "HuggingFaceTB/SmolVLM-Instruct"
PROMPT_FIELD = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class CurateConfig:
    captioner: str | None = None
    """A vision-language model that writes captions, by name or folder. `default` is SmolVLM with
    2.2 billion parameters."""
    caption_prompt: str = "Describe this image in one short sentence."
    """What the captioner is asked. `{folder}` and `{name}` are the image's folder and file."""
    caption_mode: CaptionMode = "fill"
    """Whether the captioner fills in missing captions, adds to those there, replaces them, or
    keeps them as they are."""
    caption_tokens: int = field(default=48, metadata={"ge": 1})
    """The most tokens that the captioner writes for an image."""
    near_duplicates: bool = False
    """Keep only the largest of an image's resized, recompressed or slightly cropped copies."""
    blank: bool = False
    """Drop images in which nothing can be seen."""
    min_side: int | None = field(default=None, metadata={"ge": 1})
    """Drop images whose shorter side has fewer pixels than this."""
    max_aspect: float | None = field(default=None, metadata={"ge": 1})
    """Drop images whose longer side is over this many times the shorter."""
    drop_least_similar: float = field(default=0, metadata={"ge": 0, "lt": 1})
    """The share of captions to remove, of those that match their images least. An image that
    loses all its captions is dropped."""
    similarity_model: str = "google/siglip-base-patch16-224"
    """The CLIP or SigLIP model that judges that match."""
    drop_paths: tuple[str, ...] = ()
    """Drop images whose paths match any of these globs, in which `*` matches slashes too."""
    drop_captions: tuple[str, ...] = ()
    """Drop images whose captions contain any of these regular expressions, ignoring case."""
    keep: tuple[str, ...] = field(default=(), metadata=UNKEYED)  # What it lists is in the key.
    """Images to keep whatever else is decided, by their paths in the report. An entry that ends in
    `.txt` is a file with a path on each line."""
    drop: tuple[str, ...] = field(default=(), metadata=UNKEYED)
    """The same for images to drop."""

    def __post_init__(self) -> None:
        _check_prompt(self.caption_prompt)
        for pattern in self.drop_captions:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(
                    f"{pattern!r} in drop_captions is not a regular expression: {error}."
                ) from None
        if self.caption_mode in ("add", "replace") and not self.captioner:
            raise ValueError(f"caption_mode={self.caption_mode} needs a model in captioner.")

    def reading(self, data: DataConfig) -> DataConfig:
        """Return the settings with which to read data that will be curated."""
        for source in data.named_sources:
            if source.caption_mode in ("fill", "add", "replace") and not self.captioner:
                raise UserError(f"The caption_mode of {source.name} needs a curate.captioner.")
            try:
                _check_prompt(source.caption_prompt or "")
            except ValueError as error:
                raise UserError(f"{source.name}: {error}") from None
        return replace(data, keep_uncaptioned=True) if self.captioner else data

    def is_asked_for(self, data: DataConfig) -> bool:
        """Tell whether any setting gives the stage something to do."""
        settings = [
            self.captioner,
            self.near_duplicates,
            self.blank,
            self.min_side,
            self.max_aspect,
            self.drop_least_similar,
            self.drop_paths,
            self.drop_captions,
            self.drop,
            data.keep_uncaptioned,
        ]
        return any(settings) or any(each != 1 for each in data.repeats.values())


def _check_prompt(prompt: str) -> None:
    if unknown := set(PROMPT_FIELD.findall(prompt)) - {"folder", "name"}:
        raise ValueError(f"caption_prompt may use {{folder}} and {{name}}, not {{{min(unknown)}}}.")
