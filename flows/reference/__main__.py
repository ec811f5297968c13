"""`make docs` runs this in the repository's root, to write the generated pages anew."""

from pathlib import Path

from flows.reference import generated_pages

for page, text in generated_pages(Path("docs")).items():
    page.write_text(text, "utf-8")
