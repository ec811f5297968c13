"""Reading all of a search that MLflow answers a page at a time."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlflow import MlflowClient


def all_versions(client: "MlflowClient", query: str | None) -> Iterator[Any]:
    token = None
    while True:
        page = client.search_model_versions(query, page_token=token)
        yield from page
        token = page.token
        if not token:
            return
