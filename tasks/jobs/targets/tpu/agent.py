"""What the startup script runs on each host: it starts the jobs that the flow orders.

It takes the arguments FOLDER DEADLINE HOST PEER..., and returns when the slice should be removed.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

from infra import storage
from infra.runtime import processes
from infra.storage.manifest import Manifest
from infra.tpu.control_files import ControlFiles, Order
from infra.tpu.environment import timing
from infra.tpu.timeouts import ChangeTimer

_STATE = Path("state")  # The script sends it with each report.
_LIBTPU_LOGS = Path("libtpu")
_NUM_LIBTPU_LINES = 60


class Agent:
    """Runs the flow's orders on one host. `peers` are the addresses of all hosts, in order."""

    def __init__(self, control: ControlFiles, host: int, peers: list[str]) -> None:
        self._control = control
        self._timer = ChangeTimer()
        ranks = {"RANK": str(host), "WORLD_SIZE": str(len(peers)), "MASTER_ADDR": peers[0]}
        self._env = {"MASTER_PORT": "29500"} | dict(os.environ) | ranks
        self._order: str | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._running = contextlib.ExitStack()

    def serve(self, deadline: float) -> str:
        """Follow orders until the slice should go, and return why it should.

        `deadline` is in seconds since the epoch. A job that is still running is given time to save.
        """
        with self._running:
            self._write_state("idle")
            while time.time() < deadline - timing().grace:
                if self._process and (status := self._process.poll()) is not None:
                    self._process = None
                    if status:
                        self._print_libtpu_log()
                    self._write_state("idle", status)
                lease = None
                try:
                    if self._control.stop_reason():
                        return "The slice is no longer wanted."
                    lease = self._control.lease()
                    if (order := self._control.order()) and order.id != self._order:
                        self._start(order)
                except Exception as error:  # The job may well outlast the bucket's trouble.
                    print(f"Could not reach the bucket: {error}")
                is_abandoned = self._timer.seconds_unchanged("lease", lease) > timing().idle
                if is_abandoned and not self._process:
                    return "There is no work, and the flow is gone."
                time.sleep(timing().beat)
            return "compute.tpu.max_hours is up."

    def _start(self, order: Order) -> None:
        """Stop the job that is running, if any, and start that of a new order."""
        self._running.close()
        is_done = Manifest.find(order.output) is not None  # Before a reboot, perhaps.
        self._order = order.id
        self._process = None
        if is_done:
            self._write_state("idle", 0)
            return
        print(f"Starting {order.job}")
        logs = _LIBTPU_LOGS / order.id
        logs.mkdir(parents=True, exist_ok=True)
        env = self._env | {"TPU_LOG_DIR": str(logs.absolute())}
        job = processes.child("tasks.jobs", order.job, grace_seconds=timing().grace, env=env)
        self._process = self._running.enter_context(job)
        self._write_state("running")

    def _print_libtpu_log(self) -> None:
        """Print the end of the TPU runtime's log, which says why it failed and goes with the VM."""
        file = _LIBTPU_LOGS / str(self._order) / "tpu_driver.INFO"
        with contextlib.suppress(OSError), file.open(errors="replace") as lines:
            print("libtpu's log ends:\n" + "".join(deque(lines, _NUM_LIBTPU_LINES)).rstrip())

    def _write_state(self, phase: str, status: int | None = None) -> None:
        state = json.dumps({"phase": phase, "order": self._order, "status": status})
        with storage.replacing(_STATE) as file:
            file.write_text(state[1:-1])  # The script puts these fields into an object of its own.


if __name__ == "__main__":
    folder, deadline, host, *peers = sys.argv[1:]
    agent = Agent(ControlFiles(folder), int(host), peers or ["127.0.0.1"])
    print(agent.serve(float(deadline)))
