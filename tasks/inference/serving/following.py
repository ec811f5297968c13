"""Keeping the version that an alias names loaded, and the one before it if that cannot be."""

import contextlib
import functools
import gc
import math
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from infra.errors import InterruptedRunError
from infra.progress import console
from infra.tracking import registry
from tasks.artifacts.stored_models import find_model
from tasks.inference.serving.scheduler import Scheduler
from tasks.inference.serving.versions import ServedModel

SECONDS_BETWEEN_LOOKS = 2.0
SECONDS_TO_ANSWER = 10.0
SECONDS_BEFORE_RETRY = 15.0
SECONDS_TO_LOAD = 300.0
"""A load that takes longer goes on, but counts as a problem. Its download may have stalled."""
MAX_UNANSWERED_LOOKS = 8
_RETRY_SHARE = 0.1
"""Loading holds requests up, so a version that keeps failing gets only this share of the time."""


class _Failure(NamedTuple):
    name: str
    message: str
    retry_at: float


class Follower:
    """Has the model to serve. A request reads `model` once, and keeps that version to its end."""

    def __init__(self, name: str, device: str, scheduler: Scheduler) -> None:
        self.name = name
        self.model: ServedModel | None = None
        self.loading: dict[str, float] = {}
        """When each load began. It is replaced and never changed, so any thread may read it."""
        self.num_loads = 0
        self.num_failed_loads = 0
        self._device = device
        self._scheduler = scheduler
        self._is_alias = registry.is_registry_uri(name) and "@" in name
        self._wanted = name
        """The version that the alias named at the last look, or else `name` itself."""
        self._loaded: str | None = None
        self._failure: _Failure | None = None
        self._registry_problem: str | None = None
        self._looks = threading.Semaphore(MAX_UNANSWERED_LOOKS)
        self._retired: weakref.WeakSet[ServedModel] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    @property
    def problems(self) -> list[str]:
        """Say why the version that is served may not be the right one."""
        wanted = self._wanted
        found = [problem] if (problem := self._registry_problem) else []
        if (failure := self._failure) and failure.name == wanted:
            found.append(failure.message)
        if self.loading.get(wanted, math.inf) < time.monotonic() - SECONDS_TO_LOAD:
            found.append(f"{wanted} has been loading for over {SECONDS_TO_LOAD:g} s.")
        return found

    def load_now(self) -> None:
        """Load the first version, or raise what is wrong with it."""
        if self._is_alias:
            self._wanted = registry.resolve(self.name).uri
        self._load(self._wanted)

    def start(self) -> None:
        _in_background("following", self._follow)

    def stop(self) -> None:
        self._stopped.set()

    def _follow(self) -> None:
        while not self._stopped.is_set():
            if not self._is_alias or self._look():
                self._load_if_due(self._wanted)
            if self._retired:  # A bundle refers to itself, so it does not go with its last request.
                gc.collect()
            self._stopped.wait(SECONDS_BETWEEN_LOOKS)

    def _look(self) -> bool:
        """Ask the registry what the alias names, and return whether it has said."""
        try:
            self._wanted = self._resolve_in_time()
            problem = None
        except Exception as error:  # Each kind of registry has errors of its own.
            problem = f"{self.name} cannot be looked up. {error}"
        if problem and not self._registry_problem:
            console.print(problem, style="yellow")
        self._registry_problem = problem
        return problem is None

    def _resolve_in_time(self) -> str:
        """Ask on another thread, since a database's client may wait for ever."""
        answer: Future[str] = Future()

        def look() -> None:
            try:
                answer.set_result(registry.resolve(self.name).uri)
            except Exception as error:
                answer.set_exception(error)
            finally:
                self._looks.release()

        if self._looks.acquire(blocking=False):
            _in_background("registry", look)
        with contextlib.suppress(TimeoutError):
            return answer.result(SECONDS_TO_ANSWER)
        raise InterruptedRunError(f"The registry has not answered in {SECONDS_TO_ANSWER:g} s.")

    def _load_if_due(self, name: str) -> None:
        """Each version loads on a thread of its own, so a stalled download delays no other."""
        with self._lock:
            failure = self._failure
            is_resting = failure and failure.name == name and time.monotonic() < failure.retry_at
            if name != self._loaded and name not in self.loading and not is_resting:
                self.loading = self.loading | {name: time.monotonic()}
                _in_background("loading", functools.partial(self._try_to_load, name))

    def _try_to_load(self, name: str) -> None:
        try:
            self._load(name)
        except Exception as error:
            now = time.monotonic()
            rest = max(SECONDS_BEFORE_RETRY, (now - self.loading[name]) / _RETRY_SHARE)
            message = f"{name} cannot be loaded. {error}"
            if message not in self.problems and not self._stopped.is_set():
                console.print(message, style="yellow")
            self.num_failed_loads += 1
            if name == self._wanted:
                self._failure = _Failure(name, message, now + rest)
        finally:
            gc.collect()  # Half a model must not stay on the GPU.
            with self._lock:
                self.loading = {each: began for each, began in self.loading.items() if each != name}

    def _load(self, name: str) -> None:
        """Load a version and serve it, unless the alias moves on meanwhile."""
        model = ServedModel(find_model(name), self.model)
        if name != self._wanted:
            return
        self._scheduler.call(functools.partial(model.load, self._device))
        with self._lock:
            if name != self._wanted:
                self._retired.add(model)
                return
            if self.model:
                self._retired.add(self.model)
            self.model = model
            self._loaded = name
            self._failure = None
            self.num_loads += 1
        console.print(f"Serving {model.uri}")


def _in_background(name: str, function: Callable[[], Any]) -> None:
    """A thread that waits on a network must not keep the server from ending."""
    threading.Thread(target=function, name=name, daemon=True).start()
