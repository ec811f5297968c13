"""The queue of questions, and the one thread that answers them in batches.

A future here stays pending until it has its result, so that it can be cancelled at any time. That
takes its question out of the queue, and stops a batch once nobody is left waiting for it.
"""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from PIL import Image

from models.errors import ModelError
from models.request import GenerateRequest
from tasks.inference.origins import Origin
from tasks.inference.publishing.pyfunc import Question, ask
from tasks.inference.serving.versions import ServedModel

_log = logging.getLogger(__name__)

# Clients that were answered together ask again together. A batch waits for as long as they keep
# arriving, or it would leave with the first of them.
_SECONDS_BETWEEN_ARRIVALS = 0.005
_MOST_SECONDS_TO_GATHER = 0.05
_MAX_PIXELS = 2048**2
"""In one image, unless the model was trained on larger ones."""
_MAX_PIXELS_IN_ALL = 2**28

Hangup = Future[None]
"""Is done once the client has left."""


class Answer(NamedTuple):
    outputs: list[Any]
    """The images, or the one caption or score."""
    to_png: Callable[[Image.Image], bytes]
    """Encodes one of those images, with all that it takes to draw it again."""


@dataclass(eq=False)
class _Job:
    model: ServedModel
    question: Question
    batch_key: Hashable | None
    future: Future[Answer] = field(default_factory=Future)


class Scheduler:
    def __init__(self, batch_size: int, on_batch: Callable[[int], None]) -> None:
        """`on_batch` is told how many images each batch had."""
        self._batch_size = batch_size
        self._on_batch = on_batch
        self._changed = threading.Condition()
        self._queue: list[_Job] = []
        self._calls: list[tuple[Callable[[], None], Future[None]]] = []
        self._last_arrival = 0.0
        self._is_closed = False
        self.problem: str | None = None
        """Why the last question failed, if that was no fault of its own."""
        self._thread = threading.Thread(target=self._work, name="model", daemon=True)
        self._thread.start()

    def answer(
        self, model: ServedModel, questions: Sequence[Question], hangup: Hangup
    ) -> list[Answer]:
        """Wait for the answers to one client's questions. Raise `CancelledError` if it leaves."""
        _check_sizes(model, questions)
        jobs = [_Job(model, each, model.bundle.batch_key(each.request)) for each in questions]
        with self._changed:
            if self._is_closed:
                raise CancelledError
            self._queue += jobs
            self._last_arrival = time.monotonic()
            self._changed.notify()
        hangup.add_done_callback(lambda _: self._withdraw(jobs))
        try:
            return [job.future.result() for job in jobs]
        finally:
            self._withdraw(jobs)  # After one failure, the others are of no use.
            jobs.clear()  # The callback would keep them, and their images, until a collection.

    def call(self, function: Callable[[], None]) -> None:
        """Have the model's thread call a function before its next batch, and wait for that."""
        future: Future[None] = Future()
        with self._changed:
            if self._is_closed:
                raise CancelledError
            self._calls.append((function, future))
            self._changed.notify()
        future.result()

    @property
    def num_waiting(self) -> int:
        return len(self._queue)

    def close(self) -> None:
        """Drop whatever is left, and wait until the thread has ended."""
        with self._changed:
            self._is_closed = True
            self._withdraw(self._queue)
            for _, future in self._calls:
                future.cancel()
            self._calls.clear()
            self._changed.notify()
        self._thread.join()

    def _withdraw(self, jobs: Sequence[_Job]) -> None:
        with self._changed:
            for job in list(jobs):
                job.future.cancel()
            self._queue = [job for job in self._queue if not job.future.done()]

    def _work(self) -> None:
        while not self._is_closed:
            self._take_a_turn()  # Its variables go with it, so no old version is kept alive.

    def _take_a_turn(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._calls or self._queue or self._is_closed)
            call = self._calls.pop(0) if self._calls else None
            batch = [] if call else self._gather()
        if call:
            function, future = call
            try:
                function()
                future.set_result(None)
            except BaseException as error:
                future.set_exception(_as_exception(error))
        elif batch:
            self._answer(batch)

    def _gather(self) -> list[_Job]:
        """Take the oldest job out of the queue, with as many as can be drawn beside it."""
        deadline = time.monotonic() + _MOST_SECONDS_TO_GATHER
        while True:
            batch, is_full = self._next_batch()
            until = min(deadline, self._last_arrival + _SECONDS_BETWEEN_ARRIVALS)
            if is_full or time.monotonic() >= until:
                self._queue = [job for job in self._queue if job not in batch]
                return batch
            self._changed.wait(until - time.monotonic())

    def _next_batch(self) -> tuple[list[_Job], bool]:
        """Return the batch that the queue has now, and whether waiting could add nothing to it."""
        if not self._queue or self._queue[0].batch_key is None:
            return self._queue[:1], True
        first, *others = self._queue
        request = first.question.request
        room = min(self._batch_size, first.model.bundle.images_in_a_pass(request)) - request.n
        batch = [first]
        for job in others:
            is_alike = job.model is first.model and job.batch_key == first.batch_key
            if is_alike and job.question.request.n <= room:
                batch.append(job)
                room -= job.question.request.n
        return batch, room <= 0

    def _answer(self, batch: list[_Job]) -> None:
        """Settle every job of a batch. One that fails takes no other with it."""

        def stop_if_nobody_waits(_: float) -> None:
            if self._is_closed or all(job.future.done() for job in batch):
                raise CancelledError

        first = batch[0]
        try:
            with first.model.bundle.watch(stop_if_nobody_waits):
                if first.batch_key is None:
                    self._answer_alone(first)
                else:
                    self._draw_together(batch)
        except CancelledError:
            self._withdraw(batch)
        except BaseException as error:
            if len(batch) == 1:
                self._fail(first, _as_exception(error))
            else:
                _log.warning("A batch failed, so each of its requests is drawn alone: %s", error)
        # By now a batch that was too large for the device has given its memory back.
        for job in batch:
            if not job.future.done():
                self._answer([job])

    def _answer_alone(self, job: _Job) -> None:
        bundle = job.model.bundle
        request, prompt, file = job.question
        request = replace(request, batch_size=self._batch_size)
        outputs = ask(bundle, Question(request, prompt, file))
        small = None
        if request.task == "upscale":
            small = bundle.reader.pixels(file, halved=request.mode == "low-level")
        self._on_batch(request.num_drawn)
        self._settle(job, request, outputs, small)

    def _draw_together(self, batch: Sequence[_Job]) -> None:
        bundle = batch[0].model.bundle
        drawings = {}
        for job in batch:
            try:
                drawings[job] = bundle.prepare(job.question.prompt, job.question.request)
            except ModelError as error:
                self._fail(job, error)
        if not drawings:
            return
        latents = bundle.draw_together(list(drawings.values()), self._batch_size)
        self._on_batch(sum(map(len, latents)))
        for (job, drawing), own in zip(drawings.items(), latents, strict=True):
            if not job.future.cancelled():
                self._settle(job, drawing.request, bundle.finish(drawing, own))

    def _settle(
        self, job: _Job, request: GenerateRequest, outputs: list[Any], small: Any = None
    ) -> None:
        model = job.model
        origin = Origin(model.stored, model.bundle, request, model.digest)
        to_png = functools.partial(origin.png, prompt=job.question.prompt, small=small)
        self.problem = None
        with contextlib.suppress(InvalidStateError):  # Its client has just left.
            job.future.set_result(Answer(outputs, to_png))

    def _fail(self, job: _Job, error: Exception) -> None:
        if not isinstance(error, ModelError):
            self.problem = f"The last request failed: {error}"
        with contextlib.suppress(InvalidStateError):
            job.future.set_exception(error)


def _as_exception(error: BaseException) -> Exception:
    """A panic in a tokenizer's Rust is no `Exception`, and would end whichever thread met it."""
    return error if isinstance(error, Exception) else RuntimeError(repr(error))


def _check_sizes(model: ServedModel, questions: Sequence[Question]) -> None:
    """Refuse images so large that they would keep the model, or the memory, from everyone else."""
    spec = model.bundle.spec
    most = max(_MAX_PIXELS, *(height * width for height, width in spec.shapes))
    total = 0
    for request, _, _ in questions:
        height, width = spec.shape_for(request.width, request.height)
        if height * width > most:
            raise ModelError(
                f"A served image may have at most {most:,} pixels, and {width} by {height} is more."
            )
        total += request.num_drawn * height * width
    if total > _MAX_PIXELS_IN_ALL:
        raise ModelError(
            f"A request may ask for at most {_MAX_PIXELS_IN_ALL:,} pixels in all, not {total:,}. "
            "Ask for fewer images at a time."
        )
