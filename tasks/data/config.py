"""The settings under `data`: where the images and captions are, and what is made of them."""

import posixpath
import re
import unicodedata
from dataclasses import dataclass, field, replace
from typing import Literal

from infra.images import MAX_PIXELS, Fit, ImagePolicy

EVAL_IMAGES = 1000
"""Enough to tell apart two models whose losses differ by a few thousandths."""
_MOST_HELD_OUT = 0.15
_MAX_SHARD_SAMPLES = 2048
_MAX_SHARD_BYTES = 192 * 2**20
_COMPRESSION = {"raw": 1, "lossless": 2, "jpeg": 6}  # Rough ratios for photographs.
_MAX_WEIGHT_RATIO = 100
# A letter or a digit, but none of the scripts that put no spaces between words.
_WORD_CHARACTER = r"[^\W\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]"
# The settings that a `SourceConfig` may have in place of the run's.
_OVERRIDABLE = (
    *("format", "image_column", "caption_column", "caption_template", "group_column"),
    *("encoding", "caption_per_line"),
)

CaptionMode = Literal["fill", "add", "replace", "keep"]


@dataclass(frozen=True)
class SourceConfig:
    """An entry of `data.source` with settings of its own. Those left out are the run's."""

    path: str
    """Anything that `data.source` may be on its own."""
    name: str = ""
    """Begins its images' paths. By default, the last part of `path`."""
    weight: float = field(default=1, metadata={"gt": 0})
    """How often each of its images is trained on, beside those of other sources."""
    max_samples: int | None = field(default=None, metadata={"ge": 1})
    """A limit of its own. Sources without one share `data.max_samples`."""
    format: str | None = None
    """In place of `data.format`."""
    image_column: str | None = None
    """In place of `data.image_column`."""
    caption_column: str | None = None
    """In place of `data.caption_column`."""
    caption_template: str | None = None
    """In place of `data.caption_template`."""
    group_column: str | None = None
    """In place of `data.group_column`."""
    encoding: str | None = None
    """In place of `data.encoding`."""
    caption_per_line: bool | None = None
    """In place of `data.caption_per_line`."""
    caption_mode: CaptionMode | None = None
    """In place of `curate.caption_mode`."""
    caption_prompt: str | None = None
    """In place of `curate.caption_prompt`."""

    def __post_init__(self) -> None:
        if not self.name:
            object.__setattr__(self, "name", posixpath.basename(self.path.rstrip("/")))


@dataclass(frozen=True)
class DataConfig:
    """Where the images and captions are, and how to read them."""

    source: str | tuple[str | SourceConfig, ...] | None = None
    """A folder, file, glob, brace range, `pipe:` command or dataset name, or a list of them. An
    entry of the list may have [settings and a weight](data.md#several-sources) of its own."""

    eval_source: str | tuple[str, ...] | None = None
    """Held-out data. Without it, [some of the source](data.md#the-held-out-split) is held out."""

    image_size: int = field(default=256, metadata={"ge": 1, "le": 8192})
    """The side in pixels of the square that every image becomes, or its height. With buckets, every
    image has about the area of that square."""

    image_width: int | None = field(default=None, metadata={"ge": 1, "le": 8192})
    """The width in pixels of every image, if they are not to be square."""

    channels: Literal[1, 3] = 3
    """3 for colour, 1 for grey."""

    fit: Fit = "crop"
    """Give an image that shape by cropping its middle or by padding it, or keep its own shape to
    the nearest [bucket](data.md#buckets)."""

    bucket_multiple: int | None = field(default=None, metadata={"ge": 1})
    """Make the buckets' sides multiples of this too. A published pipeline sets its own."""

    background: tuple[int, int, int] = (255, 255, 255)
    """The red, green and blue, up to 255, behind transparency and in padding."""

    max_samples: int | None = field(default=None, metadata={"ge": 1})
    """Read only this many samples, drawn from across the source."""

    eval_fraction: float = field(default=0.02, metadata={"gt": 0, "lt": 1})
    """The share of images that is always held out, chosen by a hash of their content."""

    eval_images: int | None = field(default=None, metadata={"ge": 0})
    """Hold out more until there are this many, or 15% of the images. A run takes 1,000, unless it
    sets `eval_fraction`."""

    group_column: str | None = None
    """A column, such as a product's id, whose rows are held out together or not at all."""

    image_column: str | None = None
    """The column with the image, its path or its URL. Usual names are found without it."""

    caption_column: str | None = None
    """The column with a caption or a list of them. Usual names are found without it."""

    caption_template: str | None = None
    """A caption made of columns: "{colour} {title}". Class folders get "a photo of a {label}"."""

    trigger: str | None = None
    """[The words that will call the subject up](data.md#a-trigger). Every caption names them, and
    an image that has no caption gets them alone."""

    format: str | None = None
    """The source's format, for a folder that holds several. It is detected without this."""

    encoding: str | None = None
    """The encoding of every text file, such as cp1251. By default, each file's is detected."""

    caption_per_line: bool | None = None
    """True makes a caption of each line of a caption file, and false one of the whole file. By
    default, lines are captions unless they [read as one text](sources.md#caption-files)."""

    pool_splits: bool = False
    """Ignore [the source's own split](data.md#your-own-split), such as `train/` and `test/`."""

    keep_uncaptioned: bool = False
    """Pass images that have no caption on to curation, and make none from folders' names.
    `curate.captioner` switches this on."""

    skip_unreachable: bool = False
    """Reject an image URL whose server keeps failing, instead of stopping."""

    max_caption_length: int = field(default=2000, metadata={"ge": 1})
    """Captions with more characters than this are cut, and counted."""

    max_reject_rate: float = field(default=0.1, metadata={"ge": 0, "le": 1})
    """The stage fails if a larger share of what it read is unusable."""

    max_pixels: int = field(default=MAX_PIXELS, metadata={"ge": 1, "le": 178_000_000})
    """An image with more pixels is rejected without being decoded."""

    max_record_bytes: int = field(default=64 * 2**20, metadata={"ge": 1})
    """A larger image file, line or record is rejected without being parsed."""

    codec: Literal["raw", "lossless", "jpeg"] = "raw"
    """[How shards hold their images](data.md#storage). `jpeg` takes about a seventh of the room."""

    image_ids: Literal["auto", "original", "resized"] = "auto"
    """What an image's id, and so [the held-out split](data.md#the-held-out-split), is a hash of.
    `auto` is `original`, except in storage that already has ids of resized pixels."""

    shard_size: int | None = field(default=None, metadata={"ge": 1})
    """Images in a shard. By default 2048, or fewer to stay within about 192 MiB."""

    version: str | int | None = None
    """Change this when data behind a `pipe:` or image URLs change: they have no listing."""

    def __post_init__(self) -> None:
        if isinstance(self.source, list):  # As JSON gives it back.
            entries = (SourceConfig(**e) if isinstance(e, dict) else e for e in self.source)
            object.__setattr__(self, "source", tuple(entries))
        if self.trigger is not None and not self.trigger.strip():
            raise ValueError(
                "trigger is blank. Give it the words for the subject, or leave it out."
            )
        names = [each.name for each in self.named_sources]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"Two sources are called {repeated[0]!r}. Give each a `name`.")
        weights = [each.weight for each in self.named_sources] or [1]
        if max(weights) > _MAX_WEIGHT_RATIO * min(weights):
            raise ValueError(
                f"One source's weight is over {_MAX_WEIGHT_RATIO} times another's. Bring them "
                "closer, and give the large source a `max_samples`."
            )

    @property
    def named_sources(self) -> list[SourceConfig]:
        """The source's entries if any has settings of its own, and otherwise none."""
        entries = self.source if isinstance(self.source, tuple) else ()
        if all(isinstance(each, str) for each in entries):
            return []
        return [SourceConfig(each) if isinstance(each, str) else each for each in entries]

    @property
    def has_several_sources(self) -> bool:
        return isinstance(self.source, tuple) and len(self.source) > 1

    @property
    def repeats(self) -> dict[str, float]:
        """How often an epoch has each image of each named source: once, for the lightest."""
        lightest = min((each.weight for each in self.named_sources), default=1)
        return {each.name: each.weight / lightest for each in self.named_sources}

    def num_to_hold_out(self, num_images: int) -> int:
        """Return how many images to hold out, if `eval_fraction` gives fewer."""
        if self.eval_source is not None:
            return 0
        return min(self.eval_images or 0, round(_MOST_HELD_OUT * num_images))

    def with_trigger(self, caption: str) -> str:
        """Return a caption that names the trigger, if one is set. An empty one becomes it."""
        if self.trigger is None:
            return caption
        trigger = unicodedata.normalize("NFC", " ".join(self.trigger.split()))
        caption = re.sub(r"(?i)\[trigger\]", lambda _: trigger, caption).strip()
        as_whole_words = rf"(?<!{_WORD_CHARACTER}){re.escape(trigger)}(?!{_WORD_CHARACTER})"
        if re.search(as_whole_words, caption, re.IGNORECASE):
            return caption
        return f"{trigger}, {caption}" if caption else trigger

    @property
    def takes_uncaptioned(self) -> bool:
        """Whether an image without a caption is used, and gets none from its folder's name."""
        return self.keep_uncaptioned or self.trigger is not None

    def for_source(self, source: SourceConfig) -> "DataConfig":
        """Return the settings with which one source is read."""
        own = {name: value for name in _OVERRIDABLE if (value := getattr(source, name)) is not None}
        if "caption_template" in own:  # It is then meant for this source and no other.
            own["source"] = source.path
        if source.caption_mode == "keep":  # No captioner will fill in what it lacks.
            own["keep_uncaptioned"] = False
        return replace(self, **own)

    @property
    def policy(self) -> ImagePolicy:
        """How an image file becomes the pixels that the model sees."""
        return ImagePolicy(
            self.image_size,
            self.channels,
            self.fit,
            self.background,
            self.image_width,
            self.bucket_multiple,
        )

    @property
    def bytes_per_image(self) -> float:
        """About what a photograph takes in a shard."""
        return self._raw_bytes / _COMPRESSION[self.codec]

    @property
    def images_per_shard(self) -> int:
        fitting = _COMPRESSION[self.codec] * _MAX_SHARD_BYTES // self._raw_bytes
        return self.shard_size or max(1, min(_MAX_SHARD_SAMPLES, fitting))

    @property
    def _raw_bytes(self) -> int:
        return self.image_size * (self.image_width or self.image_size) * self.channels
