"""Files of prompts."""

import charset_normalizer

from infra import storage
from infra.errors import UserError


def read_prompts(url: str) -> list[str]:
    """The lines that are not blank, of a file in any Unicode encoding or Windows-1252."""
    try:
        data = storage.read_bytes(storage.absolute(url))
    except OSError as error:
        raise UserError(f"Cannot read the prompts in {url}: {error}") from None
    encodings = ["utf_8", "utf_16", "utf_16_le", "utf_32", "cp1252"]
    text = charset_normalizer.from_bytes(data, cp_isolation=encodings, threshold=1).best()
    if text is None:
        raise UserError(f"{url} is not a text file. Save it as UTF-8, a prompt on each line.")
    return [line.strip() for line in str(text).splitlines() if line.strip()]
