"""Make something go wrong when one of a command's processes is about to publish a certain file.

TESSERA_TEST_FAULT is "WHAT PATTERN", and the pattern is searched for in the file's path. WHAT is a
signal for the whole command, an errno's name for that write, or DIE for that process alone.

TESSERA_TEST_DELAY puts a signal or a death off by some seconds. With TESSERA_TEST_ONCE, the name of
a file, only the first process to get there is struck. TRACE appends every path to that file.
"""

import errno
import os
import re
import signal
import sys
import threading
import time

_WHAT, _PATTERN = os.environ["TESSERA_TEST_FAULT"].split(" ", 1)
_COMMAND = int(os.environ.setdefault("TESSERA_TEST_COMMAND", str(os.getpid())))
_DELAY = float(os.environ.get("TESSERA_TEST_DELAY", 0))
_ONCE = os.environ.get("TESSERA_TEST_ONCE")
_fired = []


def _role():
    if os.getpid() == _COMMAND:
        return "flow"
    return "trainer" if "tasks.jobs" in sys.orig_argv else "worker"


def _is_first():
    try:
        os.close(os.open(_ONCE, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def _audit(event, arguments):
    is_publishing = event in ("os.rename", "shutil.copyfile")  # MLflow copies its artifacts.
    if not is_publishing or _fired or not re.search(_PATTERN, path := str(arguments[1])):
        return
    if _WHAT == "TRACE":
        with open(_ONCE, "a") as file:  # noqa: PTH123
            file.write(f"{_role()} {path}\n")
    elif hasattr(errno, _WHAT):
        raise OSError(getattr(errno, _WHAT), os.strerror(getattr(errno, _WHAT)), path)
    elif not _ONCE or _is_first():
        _fired.append(True)
        who, number = (_COMMAND, _WHAT) if _WHAT != "DIE" else (os.getpid(), "SIGKILL")
        if _DELAY:
            threading.Timer(_DELAY, os.kill, [who, getattr(signal, number)]).start()
            return
        os.kill(who, getattr(signal, number))
        if number == "SIGKILL":  # This process must notice by itself, and never publish the file.
            time.sleep(600)


sys.addaudithook(_audit)
