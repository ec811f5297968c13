"""Where the servers of `tessera up` are, for the other commands that use the same home."""

import os
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock, Timeout

from infra import storage

DEFAULT_PORTS = {"prefect": 4200, "mlflow": 5000}


def file() -> Path:
    """Return the file in which `tessera up` announces its servers."""
    return storage.home() / "services.json"


def up_lock() -> FileLock:
    """Return the lock that `tessera up` holds for as long as it runs."""
    return FileLock(storage.home() / "services.lock", timeout=0)


def running() -> dict[str, str]:
    """Return the addresses of the "prefect" and "mlflow" servers, while `tessera up` runs."""
    if not file().exists():
        return {}
    try:
        with up_lock():  # Nobody holds it, so the file is what a killed `tessera up` has left.
            file().unlink(missing_ok=True)
            return {}
    except Timeout:
        return storage.read_json(str(file()))


def own_address(service: str, url: str) -> str | None:
    """Return the address of that server of `tessera up`, if `url` leads to it.

    The password goes to no other server, even on this machine.
    """
    address = running().get(service)
    parts = urlsplit(url)
    origin = f"{parts.scheme}://{parts.netloc}"
    return address if origin.replace("//localhost:", "//127.0.0.1:") == address else None


def pages(service: str) -> str:
    """Return where a service's pages are, or else where a plain `tessera up` will have them."""
    return running().get(service, f"http://127.0.0.1:{DEFAULT_PORTS[service]}")


def bypass_proxies() -> None:
    """Keep requests to our servers, and the password in them, away from `HTTP_PROXY`."""
    proxies = urllib.request.getproxies_environment()
    direct = proxies.pop("no", "")
    if proxies and direct != "*" and "127.0.0.1" not in direct.split(","):
        for name in ("no_proxy", "NO_PROXY"):
            os.environ[name] = f"{direct},127.0.0.1".lstrip(",")
