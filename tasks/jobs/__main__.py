"""`python -m tasks.jobs JOB_URL` runs a job on this host. It is safe to run again."""

import logging
import signal
import sys
import threading
import traceback

from infra.errors import UserError
from tasks.jobs.job import Job
from tasks.jobs.journal import StoredJournal

_EXIT_STATUS = {"finished": 0, "failed": 1, "refused": 2, "stopped": 128 + signal.SIGTERM}


def main(url: str) -> int:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tasks").setLevel(logging.INFO)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    job = Job.read(url)
    journal = StoredJournal(job)

    # After the first heartbeat, since importing torch takes a while.
    from tasks.jobs.work import Work, backend_for
    from tasks.training.loop import StoppedError

    try:
        Work(job, backend_for(job), journal, stop.is_set).run()
        outcome, message = "finished", ""
    except StoppedError as error:
        outcome, message = "stopped", str(error)
    except UserError as error:
        outcome, message = "refused", str(error)
    except Exception:
        outcome, message = "failed", traceback.format_exc()
    journal.close(outcome, message)
    if message and sys.stdin.isatty():  # Otherwise the flow reports it, from the heartbeat.
        print(message, file=sys.stderr)
    return _EXIT_STATUS[outcome]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
