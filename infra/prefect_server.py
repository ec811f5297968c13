"""`python -m infra.prefect_server FD` serves Prefect's API on an inherited socket."""

import socket
import sys

import uvicorn
from prefect.server.api.server import create_app

if __name__ == "__main__":
    config = uvicorn.Config(create_app(ephemeral=True, final=True), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
