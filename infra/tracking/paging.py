"""Reading all of a search that MLflow answers a page at a time."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlflow import MlflowClient


def all_pages(search: Callable[..., Any], **options: Any) -> Iterator[Any]:
    token = None
    while True:
        page = search(page_token=token, **options)
        yield from page
        token = page.token
        if not token:
            return


def all_versions(client: "MlflowClient", query: str | None) -> Iterator[Any]:
    return all_pages(client.search_model_versions, filter_string=query)
