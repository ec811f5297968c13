"""Buckets on loopback, for the real gcsfs and s3fs.

Import the fixtures `gs`, `s3` or `bucket` (each in turn) into a conftest. Each is the URL of an
empty bucket, which this process and its children can reach. `empty_bucket` serves wider scopes.
"""

import contextlib
import functools
import http.server
import itertools
import logging
import sys
import threading

import fsspec
import pytest

_NUMBERS = itertools.count()
# Without these, the clients would ask a cloud's metadata service who they are.
_GS = {
    "FSSPEC_GS": '{"token": "anon"}',
    "FSSPEC_GCS": '{"token": "anon"}',
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "true",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
}
_S3 = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def _serve(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


@functools.cache
def _gs_server():
    from gcp_storage_emulator.server import RequestHandler
    from gcp_storage_emulator.storage import Storage

    class Server(http.server.HTTPServer):
        request_queue_size = 256  # It answers one at a time, and clients ask many at once.

        def handle_error(self, request, address):
            if not isinstance(sys.exception(), ConnectionError):  # Tests kill its clients.
                super().handle_error(request, address)

    RequestHandler.timeout = 3  # They freeze them too, which must not hold up the rest.
    objects = Storage(use_memory_fs=True)
    logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
    return _serve(Server(("127.0.0.1", 0), functools.partial(RequestHandler, objects))), objects


@functools.cache
def _s3_server():
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    app = DomainDispatcherApplication(create_backend_app)
    return _serve(make_server("127.0.0.1", 0, app, threaded=True))


@contextlib.contextmanager
def empty_bucket(protocol):
    """The URL of a new bucket, "gs" or "s3". The environment points at its server meanwhile."""
    name = f"bucket-{next(_NUMBERS)}"
    with pytest.MonkeyPatch.context() as patch:
        for key, value in (_GS if protocol == "gs" else _S3).items():
            patch.setenv(key, value)
        if protocol == "gs":
            from gcp_storage_emulator.handlers.buckets import create_bucket

            address, objects = _gs_server()
            patch.setenv("STORAGE_EMULATOR_HOST", address)
            for each in ("gs", "gcs"):  # fsspec read the environment when it was imported.
                patch.setitem(fsspec.config.conf, each, {"token": "anon"})
            create_bucket(name, objects)
        else:
            patch.setenv("AWS_ENDPOINT_URL", _s3_server())
            fsspec.filesystem("s3").mkdir(name)
        yield f"{protocol}://{name}"


@pytest.fixture
def gs():
    with empty_bucket("gs") as url:
        yield url


@pytest.fixture
def s3():
    with empty_bucket("s3") as url:
        yield url


@pytest.fixture(params=["gs", "s3"])
def bucket(request):
    with empty_bucket(request.param) as url:
        yield url
