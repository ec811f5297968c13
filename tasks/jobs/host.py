"""One host's attempt at a job, from its description to an account of how it ended."""

import contextlib
import logging
import os
import threading
import time
import traceback

from infra.errors import StorageError, UserError, naming_a_full_disk
from models.config import ModelError
from tasks.jobs.endings import Ending
from tasks.jobs.job import Job
from tasks.jobs.journal import Journal, StoredJournal

# A launcher ends the whole group when one host leaves. The one at fault must speak first.
_SECONDS_FOR_THE_CULPRIT = 3


def attempt(url: str, stop: threading.Event) -> Ending:
    job, host, num_hosts = Job.read(url), int(os.environ.get("RANK", 0)), 1
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tasks").setLevel(logging.ERROR if host else logging.INFO)
    journal = Journal() if host else StoredJournal(job, stop)

    # After the first heartbeat, since importing torch takes a while.
    import torch

    from infra.backends.hosts import is_loss_of_peer
    from tasks.jobs.watchdog import watching
    from tasks.jobs.work import Work, backend_for
    from tasks.training.loop import StoppedError

    try:
        backend = backend_for(job)
        host, num_hosts = backend.hosts.index, backend.hosts.count
        if host:  # Without a launcher's RANK, only the TPU runtime knew.
            journal.close()
            journal = Journal()
        with naming_a_full_disk(), contextlib.closing(journal), watching(job, backend):
            Work(job, backend, journal, stop.is_set).run()
        ending = Ending("finished", "", host, num_hosts)
    except StoppedError as error:
        ending = Ending("stopped", str(error), host, num_hosts)
    except (UserError, ModelError) as error:
        ending = Ending("refused", str(error), host, num_hosts)
    except StorageError as error:
        ending = Ending("lost", str(error), host, num_hosts)
    except torch.OutOfMemoryError as error:
        remedy = "Lower train.microbatch_size, or set train.activation_checkpointing=true."
        ending = Ending("refused", f"{str(error).partition('. ')[0]}. {remedy}", host, num_hosts)
    except Exception as error:
        if is_loss_of_peer(error):
            time.sleep(_SECONDS_FOR_THE_CULPRIT)
            ending = Ending("lost", f"Host {host} lost touch with another.", host, num_hosts)
        else:
            ending = Ending("failed", traceback.format_exc(), host, num_hosts)
    try:
        ending.write(job)
    except StorageError as error:
        logging.getLogger(__name__).error("%s", ending.message or error)
    return ending
