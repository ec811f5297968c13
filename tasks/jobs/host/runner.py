"""One host's attempt at a job, from its description to an account of how it ended."""

import contextlib
import logging
import os
import threading
import time

from infra.errors import StorageError, naming_a_full_disk
from tasks.jobs.exit_status import ExitStatus
from tasks.jobs.job import Job
from tasks.jobs.status import StoredJournal
from tasks.training.journal import Journal

# Let the failing host write its error before the launcher kills the group.
_SECONDS_FOR_THE_CULPRIT = 3


def attempt(url: str, stop: threading.Event) -> ExitStatus:
    """Run the job that is described at `url`, and store and return how it ended.

    Once `stop` is set, a training job saves a checkpoint and ends. Only host 0 reports progress.
    """
    job = Job.read(url)
    host = int(os.environ.get("RANK", 0))
    num_hosts = 1
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tasks").setLevel(logging.ERROR if host else logging.INFO)
    journal = Journal() if host else StoredJournal(job, stop)

    # After the first heartbeat, since importing torch takes a while.
    from tasks.jobs.host.failures import exit_status_for
    from tasks.jobs.host.watchdog import watching
    from tasks.jobs.host.work import Work, backend_for
    from tasks.training.loop import StoppedError

    try:
        backend = backend_for(job)
        host = backend.hosts.index
        num_hosts = backend.hosts.count
        if host:  # Without a launcher's RANK, only the TPU runtime knew.
            journal.close()
            journal = Journal()
        with naming_a_full_disk(), contextlib.closing(journal), watching(job, backend):
            Work(job, backend, journal, stop.is_set).run()
        ended = ExitStatus("finished", "", host, num_hosts)
    except StoppedError as error:
        ended = ExitStatus("stopped", str(error), host, num_hosts)
    except Exception as error:
        ended = exit_status_for(error, host, num_hosts)
        if ended.lost_peer:
            time.sleep(_SECONDS_FOR_THE_CULPRIT)
    try:
        ended.write(job)
    except StorageError as error:
        logging.getLogger(__name__).error("%s", ended.message or error)
    return ended
