"""What a running job says about itself, written to its folder from a background thread.

`heartbeat.json` has the progress and the latest lines of log, `curves.json` every point so far, and
`pictures/` previews. The same thread looks for `stop`, by which anyone can ask the job to save and
end.
"""

import logging
import threading
import time
from collections.abc import Sequence
from typing import Any

from PIL import Image

from infra import storage
from infra.images import encode_png
from infra.tpu.environment import timing
from tasks.jobs.job import Job
from tasks.training.journal import Journal

HEARTBEAT = "heartbeat.json"
CURVES = "curves.json"
IMAGES = "pictures"
STOP = "stop"
_MESSAGES_KEPT = 20

_log = logging.getLogger(__name__)


class _Messages(logging.Handler):
    """Keeps the time, the level and the text of the latest records."""

    def __init__(self) -> None:
        super().__init__()
        self.latest: list[tuple[float, int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        message = record.created, record.levelno, record.getMessage()
        self.latest = [*self.latest, message][-_MESSAGES_KEPT:]


class StoredJournal(Journal):
    """A journal that is written to the job's folder, without making training wait for that."""

    def __init__(self, job: Job, stop: threading.Event) -> None:
        self._job = job
        self._stop = stop
        self._status: dict[str, Any] = {"done": 0, "total": None}
        self._unwritten: dict[str, Any] = {}  # Curves and images, by their paths in the folder.
        self._messages = _Messages()
        logging.getLogger("tasks").addHandler(self._messages)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="journal", daemon=True)
        self._thread.start()

    def progress(self, done: int, total: int | None) -> None:
        self._status = {"done": done, "total": total}

    def curves(self, points: Sequence[dict[str, Any]]) -> None:
        self._unwritten[CURVES] = list(points)

    def image(self, name: str, image: Image.Image) -> None:
        self._unwritten[f"{IMAGES}/{name}.png"] = image

    def close(self) -> None:
        logging.getLogger("tasks").removeHandler(self._messages)
        self._closing.set()
        self._thread.join()
        self._write()

    def _beat(self) -> None:
        seconds = 1 if storage.is_local(self._job.root) else timing().beat
        self._write()
        while not self._closing.wait(seconds):
            self._write()

    def _write(self) -> None:
        try:
            for name in list(self._unwritten):
                self._write_entry(name)
            heartbeat = self._status | {"time": time.time(), "messages": self._messages.latest}
            storage.write_json(self._job.url(HEARTBEAT), heartbeat)
            if storage.exists(self._job.url(STOP)):
                self._stop.set()
        except Exception as error:  # Whatever the store raises, training matters more.
            _log.warning("Could not write the job's progress, and will try again: %s", error)

    def _write_entry(self, name: str) -> None:
        value = self._unwritten.pop(name)
        data = encode_png(value) if isinstance(value, Image.Image) else storage.to_json(value)
        try:
            storage.write_bytes(self._job.url(name), data)
        except Exception:
            self._unwritten.setdefault(name, value)  # Unless a newer one has come meanwhile.
            raise
