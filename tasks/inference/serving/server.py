"""Putting the server together, and running it until it is told to stop."""

import contextlib
import gc
import os
import socket
from collections.abc import Iterator

import uvicorn

from infra.errors import UserError
from infra.services import guard, secret
from models.io.devices import choose_device
from tasks.inference.serving.following import Follower
from tasks.inference.serving.gate import gated
from tasks.inference.serving.metrics import FollowerCollector, Metrics
from tasks.inference.serving.routes import create_api
from tasks.inference.serving.scheduler import Scheduler

# Longer than clients and load balancers keep an idle connection, or one might be closed just as a
# request is sent on it.
_KEEP_ALIVE_SECONDS = 75


def serve(
    name: str, host: str, port: int, device: str, batch_size: int, queue_size: int, wait: bool
) -> None:
    """Serve until a signal comes, and then finish the requests that have been accepted."""
    gc.freeze()  # Collections then pass over the libraries, and hardly hold up a request.
    with (
        listen(host, port) as listener,  # First, since loading takes long.
        create_server(name, host, device, batch_size, queue_size, wait) as server,
    ):
        address = f"[{host}]" if ":" in host else host
        print(
            f"The server is at http://{address}:{listener.getsockname()[1]}\n"
            f"OpenAI's clients add /v1 to that. Their API key is in {secret.whereabouts()}\n"
            "Ctrl-C stops it.",
            flush=True,
        )
        server.run([listener])


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise UserError(
            f"Cannot listen on port {port} of {host} ({reason}). Choose another --port or --host."
        ) from None
    # Connections inherit this. Without it, a reply's body waits 40 ms for its headers' receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextlib.contextmanager
def create_server(
    name: str, host: str, device: str, batch_size: int, queue_size: int, wait: bool
) -> Iterator[uvicorn.Server]:
    """Yield a server that is ready to run. Unless it is to `wait` for its model, it has one."""
    if device == "xla":
        raise UserError("XLA would compile anew for each size of batch. Serve on cpu, cuda or mps.")
    choose_device(device)
    metrics = Metrics()
    with contextlib.closing(Scheduler(batch_size, metrics.batch_images.observe)) as scheduler:
        follower = Follower(name, device, scheduler)
        metrics.registry.register(FollowerCollector(follower))
        api = create_api(follower, scheduler, metrics, queue_size)
        app = gated(api, follower, metrics, is_published=host not in guard.LOOPBACK)
        if not wait:
            follower.load_now()
        follower.start()
        config = uvicorn.Config(
            app,
            log_level="warning",
            lifespan="off",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        try:
            yield uvicorn.Server(config)
        finally:
            follower.stop()
