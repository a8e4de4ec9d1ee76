"""Work that many threads ask for and only the first one does."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

from nightly.support import stop

R = TypeVar("R")


class Once(Generic[R]):
    def __init__(self) -> None:
        self._futures: dict[Hashable, Future[R]] = {}
        self._lock = threading.Lock()

    def __call__(self, key: Hashable, work: Callable[[], R]) -> R:
        """Gives every caller with this key the first caller's value or error."""
        mine: Future[R] = Future()
        with self._lock:
            future = self._futures.setdefault(key, mine)
        if future is mine:
            try:
                mine.set_result(work())
            except BaseException as error:
                mine.set_exception(error)
        return stop.result(future)
