"""Writing to an MLflow run without depending on it: while MLflow is away, writes wait here."""

import contextlib
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager

from infra.errors import InterruptedRunError
from infra.tracking import Run

_SECONDS_BETWEEN_TRIES = 60  # Each holds the flow up for as long as the client keeps trying.


class Outbox:
    """A queue of writes to one MLflow run, which is opened when the first is delivered."""

    def __init__(self, open_run: Callable[[], Run], warn: Callable[[str], None]) -> None:
        self._open = open_run
        self._warn = warn
        self._run: Run | None = None
        self._waiting: dict[Hashable, Callable[[Run], object]] = {}
        self._failed_at: float | None = None

    def send(self, name: Hashable, write: Callable[[Run], object]) -> None:
        """Write now or later. This replaces any write of the same name that is still waiting."""
        self._waiting[name] = write
        if self._failed_at is None or time.monotonic() > self._failed_at + _SECONDS_BETWEEN_TRIES:
            self.flush()

    def flush(self) -> Exception | None:
        """Try to deliver all that is waiting, and return the error if that fails."""
        try:
            self._run = self._run or self._open()
            for name in list(self._waiting):
                self._waiting[name](self._run)
                del self._waiting[name]
        except Exception as error:  # Whatever it is, training matters more.
            if self._failed_at is None:
                self._warn(
                    f"MLflow cannot be written to. The run goes on, and it will catch up. {error}"
                )
            self._failed_at = time.monotonic()
            return error
        self._failed_at = None
        return None

    def require(self) -> Run:
        """Deliver everything and return the run, for work that cannot be done without MLflow."""
        if error := self.flush():
            raise InterruptedRunError(
                f"MLflow is needed now, and cannot be written to: {error}\nAll that was trained is "
                "stored. Run the same again when MLflow is back."
            ) from error
        assert self._run is not None
        return self._run


@contextlib.contextmanager
def open_outbox(
    open_run: Callable[[], AbstractContextManager[Run]], warn: Callable[[str], None]
) -> Iterator[Outbox]:
    """Yield an outbox for the run that `open_run` opens, and flush it at the end."""
    with contextlib.ExitStack() as stack:
        outbox = Outbox(lambda: stack.enter_context(open_run()), warn)
        try:
            yield outbox
        finally:
            outbox.flush()


class Discarding(Outbox):
    """For side work, whose curves would be mistaken for those of the run's own model."""

    def __init__(self) -> None:
        pass

    def send(self, name: Hashable, write: Callable[[Run], object]) -> None:
        pass
