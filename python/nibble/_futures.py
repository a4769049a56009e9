"""Calls that run in the background, and their futures."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ._errors import Error, log

T = TypeVar("T")


class Future(Generic[T]):
    """The answer to a call, which goes ahead whether or not anybody waits for it."""

    _value: T

    def __init__(self, name: str) -> None:
        self._name = name
        self._is_done = threading.Event()
        self._error: Exception | None = None
        self._cause: Future[Any] | None = None  # the failure for which it was skipped
        self._is_seen = False

    def done(self) -> bool:
        return self._is_done.is_set()

    def result(self, timeout: float | None = None) -> T:
        """Waits, and raises the call's error if it has failed. A timeout does not cancel it."""
        if not self._is_done.wait(timeout):
            raise TimeoutError(f"{self._name} has not been answered within {timeout} s")
        if self._error:
            (self._cause or self)._is_seen = True
            raise self._error
        return self._value


class Lane:
    """Starts calls in the order in which they come, up to `width` at a time.

    After a call that was meant to change something has failed, all are skipped that were made
    before its error had been raised to the user. So which are applied does not depend on timing.
    """

    def __init__(self, width: int) -> None:
        self._width = width
        self._changed = threading.Condition()
        self._waiting: deque[tuple[Future[Any], Callable[[], Any], bool]] = deque()
        self._thread_count = 0
        self._open_count = 0
        self._failure: Future[Any] | None = None

    def submit(self, name: str, work: Callable[[], T], changes: bool = False) -> Future[T]:
        future: Future[T] = Future(name)
        with self._changed:
            if self._failure and not self._failure._is_seen:
                _skip(future, self._failure)
                return future
            self._waiting.append((future, work, changes))
            self._open_count += 1
            if self._thread_count < self._width:
                # Unlike an executor's threads, a daemon lets the interpreter exit.
                threading.Thread(target=self._serve, daemon=True).start()
                self._thread_count += 1
        return future

    def _serve(self) -> None:
        while True:
            with self._changed:
                if not self._waiting:
                    self._thread_count -= 1
                    return
                future, work, changes = self._waiting.popleft()
            try:
                future._value = work()
            except Exception as error:
                future._error = error
            with self._changed:
                if future._error and changes:
                    self._failure = future
                    while self._waiting:
                        _skip(self._waiting.popleft()[0], future)
                        self._open_count -= 1
                self._open_count -= 1
                future._is_done.set()
                self._changed.notify_all()

    def drain(self) -> None:
        """Waits for all calls, and raises a failure that nobody has looked at."""
        with self._changed:
            self._changed.wait_for(lambda: self._open_count == 0)
            if self._failure and not self._failure._is_seen:
                self._failure.result()

    def abandon(self, job: str) -> None:
        """Says what the user might otherwise take to have been applied."""
        with self._changed:
            if self._open_count:
                log.warning(
                    "nibble: calls to %s that were not answered, and may not be applied: %d; "
                    "wait for the result() of the last one",
                    job,
                    self._open_count,
                )
            if self._failure and not self._failure._is_seen:
                log.warning(
                    "nibble: %s failed, and no later call to %s was applied: %s",
                    self._failure._name,
                    job,
                    self._failure._error,
                )


def _skip(future: Future[Any], cause: Future[Any]) -> None:
    message = f"{future._name} was skipped, as an earlier {cause._name} failed: {cause._error}"
    future._error = Error(message, "ABORTED")
    future._cause = cause
    future._is_done.set()
