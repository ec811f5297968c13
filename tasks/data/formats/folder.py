"""Writing a folder of image files, with their captions in `captions.jsonl`."""

import json
from collections.abc import Iterable

from infra import storage
from infra.storage import fetch
from tasks.data.formats.common import Example, publishing

_FILES_PER_FOLDER = 1000


def write(examples: Iterable[Example], dest: str) -> list[str]:
    """Write the images and their manifest, in which `caption` is a list if there are several."""

    def save(numbered: tuple[int, Example]) -> bytes:
        number, example = numbered
        path = f"{number // _FILES_PER_FOLDER:05}/{number:08}.{example.extension}"
        storage.write_bytes(storage.join(dest, path), example.image)
        caption = example.captions if len(example.captions) > 1 else example.captions[0]
        return json.dumps({"image_path": path, "caption": caption}, ensure_ascii=False).encode()

    url = storage.join(dest, "captions.jsonl")
    mapper = map if storage.is_local(dest) else fetch.concurrently
    with publishing(url) as file:
        for row in mapper(save, enumerate(examples)):
            file.write(row + b"\n")
    return [url]
