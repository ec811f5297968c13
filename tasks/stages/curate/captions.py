"""Writing captions with a model, and scoring how well each caption matches its image."""

import functools
import posixpath
import re
from collections.abc import Iterator

import numpy as np

from infra.progress import Progress
from tasks.data.config import DataConfig
from tasks.data.ingest.rows import cut_caption
from tasks.stages.curate.config import PROMPT_FIELD, CurateConfig
from tasks.stages.curate.results import NO_IMAGE, CurationModel, Results
from tasks.stages.curate.table import Table

_NOT_WORDS = re.compile(r"[\W_]+")
_PAIRS = f"""
SELECT number, captions.text, images.value, texts.value FROM captions JOIN samples USING (number)
JOIN embeddings AS images USING (view_tar, view_offset)
JOIN embeddings AS texts ON texts.view_tar = samples.view_tar AND texts.view_offset = {NO_IMAGE}
    AND texts.text = captions.text
WHERE reason IS NULL
"""


def write_captions(
    table: Table,
    results: Results,
    model: CurationModel,
    config: CurateConfig,
    data: DataConfig,
    progress: Progress,
) -> int:
    """Add the model's captions to the table, and return how many images it had to look at."""
    db = table.db
    sources = {each.name: each for each in data.named_sources}

    @functools.cache
    def setting(source: str, name: str) -> str:
        """A source's own setting beats the one under `curate`."""
        return getattr(sources.get(source), name, None) or getattr(config, name)

    db.create_function("mode", 1, lambda source: setting(source, "caption_mode"))
    db.create_function(
        "prompt", 2, lambda source, path: fill_prompt(setting(source, "caption_prompt"), path)
    )
    db.execute(
        "UPDATE samples SET prompt = prompt(source, origin) WHERE reason IS NULL AND "
        "(mode(source) IN ('add', 'replace') OR mode(source) = 'fill' AND own_captions = '[]')"
    )
    requests = "SELECT view_tar, view_offset, view_size, prompt FROM samples WHERE prompt NOT NULL"
    num_computed = results.fill(model, requests, progress)
    written = (
        "FROM samples JOIN captioning USING (view_tar, view_offset) "
        "WHERE text = prompt AND length(value)"
    )
    replaced = f"SELECT number {written} AND mode(source) = 'replace'"
    db.execute(f"DELETE FROM captions WHERE number IN ({replaced})")
    db.create_function(
        "finished", 1, lambda text: data.with_trigger(cut_caption(text, data.max_caption_length))
    )
    db.execute(
        "INSERT OR IGNORE INTO captions (number, text, by_model) "
        f"SELECT number, finished(CAST(value AS TEXT)), 1 {written}"
    )
    return num_computed


def fill_with_trigger(table: Table, data: DataConfig) -> None:
    """Give the trigger alone to each image that still has no caption."""
    table.db.execute(
        "INSERT INTO captions (number, text, by_model) SELECT number, ?, 0 FROM samples "
        "WHERE number NOT IN (SELECT number FROM captions)",
        [data.with_trigger("")],
    )


def fill_prompt(template: str, path: str) -> str:
    """Put an image's folder and name into a prompt."""
    folder, name = posixpath.split(path)
    fields = {"folder": posixpath.basename(folder), "name": posixpath.splitext(name)[0]}
    # Only words stay, since with brackets a name could pass for one of the model's special tokens.
    return PROMPT_FIELD.sub(lambda match: _NOT_WORDS.sub(" ", fields[match[1]]).strip(), template)


def embed(table: Table, results: Results, model: CurationModel, progress: Progress) -> int:
    """Embed each captioned image and each caption, and return how many images were new."""
    captioned = "FROM samples JOIN captions USING (number) WHERE reason IS NULL"
    requests = (
        f"SELECT view_tar, view_offset, view_size, '' {captioned} "
        f"UNION ALL SELECT view_tar, {NO_IMAGE}, 0, text {captioned}"
    )
    return results.fill(model, requests, progress)


def score_captions(table: Table) -> None:
    """Give each caption its cosine with its image, after the mean of each kind is taken away.

    The plain cosine is low for a caption in words that the model knows little, right or wrong.
    """

    def pairs() -> Iterator[tuple[int, str, np.ndarray]]:
        """Yield a sample's number, a caption, and the [2, width] vectors of image and caption."""
        for number, text, *values in table.db.execute(_PAIRS):
            yield number, text, np.frombuffer(b"".join(values), "<f2").astype(float).reshape(2, -1)

    total = np.zeros(())
    count = 1  # One more than there are, or a caption that all images share would vanish.
    for *_, vectors in pairs():
        total = total + vectors
        count += 1
    means = total / count

    def scores() -> Iterator[tuple[float, int, str]]:
        for number, text, vectors in pairs():
            image, caption = vectors - means
            yield image @ caption / np.sqrt((image @ image) * (caption @ caption)), number, text

    table.db.executemany("UPDATE captions SET score = ? WHERE number = ? AND text = ?", scores())
