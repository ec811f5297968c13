"""Prefect flows, the run configuration, recipes and the command line."""

import sys

if sys.platform == "win32":  # Its processes, signals and sockets are those of Unix.
    sys.exit("Tessera does not run on Windows itself, so install it inside WSL (`wsl --install`).")
