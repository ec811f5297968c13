"""The checks of what a run talks to: its storage, the Hub, Prefect, MLflow and Ray."""

import os
import socket
from urllib.parse import urlsplit

import requests

from flows.config import RunConfig
from flows.doctor.faults import LimitationError
from infra import storage, tracking
from infra.errors import UserError
from infra.services import addresses, embedded

_SECONDS = 10


def storage_root(run: RunConfig) -> str:
    storage.check_writable(str(storage.home()), "Set TESSERA_HOME to a folder of your own.")
    storage.check_writable(run.root, "Set another `storage`.")
    if run.artifacts:
        storage.check_writable(run.artifacts, "Set another `artifacts`.")
    return f"{run.root} can be written."


def hub(_: RunConfig) -> str:
    from huggingface_hub import constants, get_token

    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set, so only cached models can be used."
    address = tracking.without_password(constants.ENDPOINT)
    token = get_token()
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        url = f"{constants.ENDPOINT}/api/whoami-v2"
        status = requests.get(url, headers=headers, timeout=_SECONDS).status_code
    except requests.RequestException as error:
        raise LimitationError(
            f"{address} cannot be reached ({type(error).__name__}), so only cached models can be "
            "used. Check the network and HTTPS_PROXY, or name a mirror in HF_ENDPOINT."
        ) from None
    if status == requests.codes.too_many_requests or status >= requests.codes.server_error:
        raise LimitationError(f"{address} answers with HTTP {status}. Try again in a few minutes.")
    if not token:
        return f"{address} answers. There is no token, so gated models need `hf auth login`."
    if status == requests.codes.unauthorized:
        raise UserError(f"{address} refuses the token. Run `hf auth login`, or mend HF_TOKEN.")
    accepts = "and accepts" if status == requests.codes.ok else "but does not say if it accepts"
    return f"{address} answers, {accepts} the token."


def starting_point(run: RunConfig) -> str | None:
    from flows.planning.image_settings import with_parents_images
    from flows.planning.starting_point import check_starting_point

    if not (model := run.dalle.init or run.vae.reuse):
        return None
    check_starting_point(with_parents_images(run), trains=True)
    return f"A run can start from {model}."


def prefect_server(_: RunConfig) -> str:
    url = os.environ.get("PREFECT_API_URL") or addresses.running().get("prefect")
    if not url:
        return "Each command starts its own server. `tessera up` starts one with pages."
    with embedded.prefect_api():
        return f"{tracking.without_password(url)} answers, and accepts the password."


def mlflow_server(_: RunConfig) -> str:
    tracking.check_registry()
    place = tracking.without_password(tracking.tracking_uri())
    if not tracking.exists():
        return "The first run makes the registry in TESSERA_HOME."
    try:
        with tracking.only_reading():
            tracking.client().search_registered_models(max_results=1)
    except UserError:
        raise
    except Exception as error:  # MLflow's, the database's and the network's.
        raise UserError(
            f"The registry at {place} cannot be read ({type(error).__name__}). Start its server, "
            "or check MLFLOW_TRACKING_URI, MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
        ) from None
    return f"The registry at {place} can be read."


def ray_cluster(_: RunConfig) -> str | None:
    if not (address := os.environ.get("RAY_ADDRESS")):
        return None
    parts = urlsplit(address if "://" in address else f"//{address}")
    if not parts.port:  # Such as "auto".
        return f"RAY_ADDRESS is {address}, which a run finds for itself."
    try:
        socket.create_connection((parts.hostname, parts.port), _SECONDS).close()
    except OSError as error:
        raise UserError(
            f"Nothing answers at RAY_ADDRESS={address} ({error}). Start the cluster, or unset that "
            "to work on this machine."
        ) from None
    return f"The cluster at {address} answers."
