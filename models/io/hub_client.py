"""Requests to the Hugging Face Hub that fail within seconds, and errors that say why they did.

The Hub's own client tries again for minutes. So a short question comes before anything else that
needs the Hub. If that gets no answer, this process and its children do not ask again for a while.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ..errors import ModelError

OUTAGE_VARIABLE = "TESSERA_HUB_OUTAGE"
"""Holds the last outage, so that the processes of a run wait for the Hub only once."""
_OUTAGE_SECONDS = 120
_PAUSES = (1, 3)  # Seconds before each further try after a server's error.
_LARGE_BYTES = 100 * 10**6
_NOT_THERE = (401, 403, 404)  # Without a token, a model that does not exist gets a 401.


class HubError(ModelError):
    """A published model, or one of its files, cannot be had."""


class HubUnavailableError(HubError):
    """The Hub does not say whether it has a file. The message has the cause and the remedy."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def ask_about(name: str, file: str, revision: str | None) -> Any:
    """Return a file's commit, ETag and size, or None if the Hub has no such file or model."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    try:
        url = hf_hub_url(name, file, revision=revision)
    except errors.HFValidationError:
        return None
    _raise_during_an_outage()
    seconds = constants.HF_HUB_ETAG_TIMEOUT
    try:
        metadata = _within(seconds, lambda: get_hf_file_metadata(url, timeout=seconds))
    except errors.GatedRepoError:
        raise HubError(f"{name} is gated. Accept its terms on the Hub, and set HF_TOKEN.") from None
    except errors.HfHubHTTPError as error:
        if error.response.status_code in _NOT_THERE and not _refuses_the_token(error.response):
            return None
        raise _refusal(error.response.status_code) from error
    except Exception as error:  # The client and its HTTP library have their own.
        raise _outage(first_line(error)) from error
    if not (metadata.commit_hash and metadata.etag):  # Such as the login page of a proxy.
        raise _outage("the answer is not that of a Hub")
    return metadata


def download(name: str, file: str, revision: str | None, cache_dir: str | None) -> Path | None:
    """Bring a file into the cache and return its path, or None if the model lacks it.

    The client shows a progress bar on a terminal. It takes up a transfer that is cut off, and puts
    only whole files in the cache.
    """
    from huggingface_hub import hf_hub_download

    metadata = _ask_patiently(name, file, revision)
    size = (metadata and metadata.size) or 0
    if size > _LARGE_BYTES:
        print(f"Downloading {file} of {name} ({size / 10**9:.1f} GB).", file=sys.stderr)
    try:
        # This is also how the cache learns that a file is absent.
        return Path(hf_hub_download(name, file, revision=revision, cache_dir=cache_dir))
    except Exception as error:  # The disk has errors of its own too.
        if metadata is None and _status(error) == 404:
            return None
        raise HubError(
            f"{file} of {name} could not be fetched from the Hugging Face Hub "
            f"({first_line(error.__cause__ or error)}). Run the same again."
        ) from error


def first_line(error: BaseException) -> str:
    """Shorten a library's error, so that it can be quoted in one of ours."""
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:300]}"


def _ask_patiently(name: str, file: str, revision: str | None) -> Any:
    """Ask about a file that the run cannot do without. One error of a server is not final."""
    pauses = list(_PAUSES)
    while True:
        try:
            return ask_about(name, file, revision)
        except HubUnavailableError as error:
            if error.status < 500 or not pauses:
                raise HubError(f"{file} of {name} could not be fetched. {error}") from error
            time.sleep(pauses.pop(0))


def _within(seconds: float, request: Callable[[], Any]) -> Any:
    """Limit a whole request. The client's timeout is for each address, and omits the DNS lookup."""
    answer: Future[Any] = Future()

    def run() -> None:
        try:
            answer.set_result(request())
        except Exception as error:
            answer.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)  # Nothing waits for it at exit.
    thread.start()
    thread.join(seconds)
    if not answer.done():
        raise TimeoutError(f"no answer in {seconds:g} seconds, which HF_HUB_ETAG_TIMEOUT sets")
    return answer.result()


def _refuses_the_token(response: Any) -> bool:
    has_token = "authorization" in response.request.headers
    return response.status_code == 401 and has_token and "X-Error-Code" not in response.headers


def _refusal(status: int) -> HubUnavailableError:
    if status == 401:
        why = "refuses the token (HTTP 401). Run `hf auth login`, or mend HF_TOKEN."
    elif status == 429:
        why = (
            "has had too many requests from here (HTTP 429). Wait five minutes. With a token from "
            "`hf auth login`, the limit is higher."
        )
    else:
        why = f"answers with HTTP {status}. Try again in a few minutes."
    return HubUnavailableError(f"The Hugging Face Hub {why}", status)


def _outage(cause: str) -> HubUnavailableError:
    """Remember that the Hub did not answer, and return the error for that."""
    from huggingface_hub import constants

    message = (
        f"The Hugging Face Hub cannot be reached ({cause}). Check the network, HF_ENDPOINT and "
        "HF_HUB_OFFLINE, or download the model elsewhere and name its folder."
    )
    if not constants.HF_HUB_OFFLINE:  # That costs no wait.
        until = time.time() + _OUTAGE_SECONDS
        os.environ[OUTAGE_VARIABLE] = json.dumps({"until": until, "message": message})
    return HubUnavailableError(message)


def _raise_during_an_outage() -> None:
    outage = json.loads(os.environ.get(OUTAGE_VARIABLE) or "{}")
    if time.time() < outage.get("until", 0):
        raise HubUnavailableError(outage["message"])


def _status(error: BaseException) -> int | None:
    """Return the HTTP status behind an error, which the client may have wrapped in another."""
    response = getattr(error, "response", None)
    if response is not None:
        return int(response.status_code)
    return _status(error.__cause__) if error.__cause__ else None
