"""Going on after work has run into a damaged file."""

import functools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

import tenacity

from infra.storage.manifest import DamagedError
from infra.tracking import registry
from tasks.artifacts.kinds import root_of
from tasks.inference.publishing.registered import folder_of_version
from tasks.maintenance.verification import verify
from tasks.reporting import warn

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def healing(work: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wrap `work` so that a damaged file that it runs into is mended, and it is called again.

    Stages check their own outputs before they call them cached. This is for what such a check
    cannot see, and for older outputs, such as the champion's. The work must be safe to repeat.
    """

    @functools.wraps(work)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        tried: set[str] = set()

        def is_worth_repeating(error: BaseException) -> bool:
            if not isinstance(error, DamagedError) or error.url in tried:
                return False
            tried.add(error.url)
            return _mend(error.url)

        retrying = tenacity.Retrying(retry=tenacity.retry_if_exception(is_worth_repeating))
        return retrying(work, *arguments, **options)

    return call


def _mend(url: str) -> bool:
    """Repair a file, and return whether anything has changed.

    A file that proves to be lost counts as a change, since its stage will now make it again.
    """
    if (downloads := registry.downloads()) in Path(url).parents:
        warn(f"{url} is damaged. Downloading the model again.")
        shutil.rmtree(downloads / Path(url).relative_to(downloads).parts[0])
        return True
    root = root_of(url) or _root_of_registered(url)
    damaged = verify(root, repair=True, only=url)["damaged"] if root else []
    for each in damaged:
        warn(f"{each['url']} {each['problem']}: {each['outcome']}.")
    return bool(damaged)


def _root_of_registered(url: str) -> str | None:
    """Return the storage root from which the registered model with this file was copied."""
    for version, bundle in registry.bundles().items():
        if url.startswith(f"{folder_of_version(version)}/"):
            return root_of(bundle)
    return None
