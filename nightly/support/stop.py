"""Threads, and their cooperative shutdown: a signal sets one flag, and every wait looks at it."""

import contextlib
import contextvars
import signal
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

TICK = 0.1
_received: list[int] = []
_shielded = contextvars.ContextVar("shielded", default=False)


class Interrupted(Exception):
    """SIGINT or SIGTERM arrived."""


def handle_signals() -> None:
    """Makes SIGINT and SIGTERM set the flag."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _frame: _received.append(received))


def requested() -> bool:
    """Whether a signal has arrived."""
    return bool(_received)


def exit_code() -> int:
    """The exit code for the first signal, as a shell gives it."""
    return 128 + _received[0]


def check() -> None:
    """Raises Interrupted if a signal has arrived."""
    if _received and not _shielded.get():
        raise Interrupted


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """Lets the block, and threads that it starts, go on in spite of a signal: for what must be written in any case."""
    token = _shielded.set(True)
    try:
        yield
    finally:
        _shielded.reset(token)


def sleep(seconds: float) -> None:
    """Waits, but not past a signal."""
    end = time.monotonic() + seconds
    check()
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, TICK))
        check()


def spawn(work: Callable[[], R]) -> Future[R]:
    """Runs work in a daemon thread, so that a stalled socket cannot hold up the exit."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return future


def first_done(futures: Collection[Future[R]], timeout: float = float("inf")) -> list[Future[R]]:
    """Waits until one of the futures is done, but not past a signal or the timeout, and gives those that are."""
    end = time.monotonic() + timeout
    while not wait(futures, TICK, FIRST_COMPLETED).done and time.monotonic() < end:
        check()
    return [future for future in futures if future.done()]


def all_done(futures: Iterable[Future[R]], timeout: float = float("inf")) -> None:
    """Waits until all of the futures are done, but not past a signal or the timeout."""
    end = time.monotonic() + timeout
    for future in futures:
        first_done([future], end - time.monotonic())


def result(future: Future[R], timeout: float = float("inf")) -> R:
    """Waits for a future, but not past a signal or the timeout."""
    if not first_done([future], timeout):
        raise TimeoutError
    return future.result()


def in_parallel(work: Callable[[T], R], items: Iterable[T], width: int = 8) -> list[R]:
    """Like `map`, on a few threads. The first error, in the order of the threads, is raised."""
    todo = list(enumerate(items))[::-1]
    done: dict[int, R] = {}

    def drain() -> None:
        while True:
            try:
                index, item = todo.pop()
            except IndexError:
                return
            done[index] = work(item)

    try:
        for worker in [spawn(drain) for _ in range(min(width, len(todo)))]:
            result(worker)
    finally:
        todo.clear()  # after an error, the other threads start nothing more
    return [done[index] for index in range(len(done))]


class Once(Generic[R]):
    """Does the work for each key once, and gives every caller its value.

    After an error the next caller tries again. With `keep_errors`, every caller gets that error instead.
    """

    def __init__(self, *, keep_errors: bool = False) -> None:
        self._keep_errors = keep_errors
        self._futures: dict[Hashable, Future[R]] = {}

    def __call__(self, key: Hashable, work: Callable[[], R]) -> R:
        mine: Future[R] = Future()
        while True:
            first = self._futures.setdefault(key, mine)  # atomic, so exactly one caller gets its own back
            if first is mine:
                break
            if not first.done():
                first_done([first])
            if self._keep_errors or not first.exception():
                return first.result()
        try:
            mine.set_result(work())
        except BaseException as error:
            if not self._keep_errors:
                del self._futures[key]
            mine.set_exception(error)
        return mine.result()
