"""Logs MLflow's client in when `MLFLOW_TRACKING_URI` names the server of `tessera up`.

MLflow's variables for a user and a password would be sent to every server, such as a registry
elsewhere. This plugin sees each request's address, and gives the password to our own server alone.
"""

import os
from collections.abc import Callable

from mlflow.tracking.request_auth.abstract_request_auth_provider import RequestAuthProvider
from mlflow.tracking.request_auth.registry import _request_auth_provider_registry
from requests import PreparedRequest

from infra.services import addresses, guard, secret

_NAME = "tessera"


class _Provider(RequestAuthProvider):
    def get_name(self) -> str:
        return _NAME

    def get_auth(self) -> Callable[[PreparedRequest], PreparedRequest]:
        return _authorize


def _authorize(request: PreparedRequest) -> PreparedRequest:
    url = request.url or ""
    own = addresses.own_address("mlflow", url)
    if own and "Authorization" not in request.headers:
        # Another user could be listening on the same port of localhost's IPv6 address.
        request.url = own + request.path_url
        request.headers["Authorization"] = guard.basic_authorization(secret.credentials())
    return request


_request_auth_provider_registry.register(_Provider)


def log_in_if_ours(uri: str) -> None:
    """Have MLflow's client use the plugin, if `uri` is the server of `tessera up`."""
    if addresses.own_address("mlflow", uri):
        addresses.bypass_proxies()
        os.environ.setdefault("MLFLOW_TRACKING_AUTH", _NAME)
