"""A stand-in for one host of a slice: the real startup script, run in a folder of its own."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.devices.support import LOOPBACK

# The machine's own systemd must not be touched.
_SYSTEMD_RUN = """#!/bin/bash
while [[ $1 == --* ]]; do [[ $1 == --on-active=* ]] && wait=${1#*=}; shift; done
(sleep "$wait"; exec "$@") 9>&- &
"""
# It gives the tests' Python for the new one, and its installing is whatever a test says.
_UV = """#!/bin/bash
if [[ $1 == venv ]]; then
  mkdir -p venv/bin && printf '#!/bin/sh\\nexec {python} "$@"\\n' >venv/bin/python
  chmod +x venv/bin/python
else
  {install}
fi
"""
# It takes the place of `python -m tasks.jobs`, and spares the seconds of importing torch.
_IDLE_JOB = """
import os, pathlib, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Like a job that is slow to save.
pathlib.Path(os.getenv("TPU_LOG_DIR", ""), "tpu_driver.INFO").write_text("The driver's last words.")
print("Working as {RANK} of {WORLD_SIZE}.".format(**os.environ))
while not os.path.islink("status"):
    time.sleep(0.1)
status = int(os.readlink("status"))
os.remove("status")
raise SystemExit(status)
"""


class Machine:
    def __init__(self, folder, identity, script, fate, variables):
        """With `fate.install` None, the script installs for real."""
        self.folder = folder
        self._process = None
        install = fate.install
        (tools := folder / "bin").mkdir(parents=True)
        if not fate.is_real:
            (tools / "job.py").write_text(_IDLE_JOB)
            install = f"cp bin/job.py code/tasks/jobs/__main__.py; {install}"
        programs = {"systemd-run": _SYSTEMD_RUN, "startup": script}
        if install is not None:
            programs["uv"] = _UV.format(python=sys.executable, install=install)
        for name, text in programs.items():
            (tools / name).write_text(text)
            (tools / name).chmod(0o755)
        # The real metadata service knows its caller by its address.
        (folder / ".curlrc").write_text(f'header = "X-Machine: {identity}"\n')
        path = os.environ["PATH"].split(os.pathsep)
        if install is None:  # A new machine has neither our uv nor our Python first.
            path = [each for each in path if Path(each) != Path(sys.executable).parent]
        self._env = os.environ | LOOPBACK | variables
        self._env |= {"PATH": os.pathsep.join([str(tools), *path]), "TESSERA_HOME": str(folder)}

    def boot(self):
        # After a real reboot, nothing is still dying that holds the script's lock.
        subprocess.run(["flock", self.folder / "boot.lock", "true"], check=True)
        command = [shutil.which("bash"), self.folder / "bin" / "startup"]
        options = {"stdin": subprocess.DEVNULL, "start_new_session": True}
        self._process = psutil.Popen(command, env=self._env, cwd=self.folder, **options)

    def end_job(self, status):
        (self.folder / "status").symlink_to(str(status))  # A link appears whole.

    def signal(self, number):
        """To everything on the machine. A job has a session of its own, below the agent."""
        if self._process is None:
            return
        below = []
        with contextlib.suppress(psutil.Error):
            below = self._process.children(recursive=True)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)
        for process in below:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def power_off(self):
        self.signal(9)
        if self._process is not None:
            self._process.wait()
        self._process = None

    @property
    def log(self):
        return (self.folder / "log").read_text() if (self.folder / "log").exists() else ""
