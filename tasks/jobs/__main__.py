"""`python -m tasks.jobs JOB_URL` runs a job on this host. It is safe to run again."""

import signal
import sys
import threading

from tasks.jobs.host.runner import attempt
from tasks.jobs.job import TRAINED, Job

_EXIT_STATUS = {"finished": 0, "refused": 2, "stopped": 128 + signal.SIGTERM}


def main(url: str) -> int:
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    if Job.read(url).kind not in TRAINED:  # It has nothing to save, so it need not go on.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if stop.is_set():
            return _EXIT_STATUS["stopped"]
    ended = attempt(url, stop)
    if ended.message and sys.stdin.isatty():  # Otherwise the flow reports it.
        print(ended.message, file=sys.stderr)
    return _EXIT_STATUS.get(ended.outcome, 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
