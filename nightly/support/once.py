"""Work that many threads ask for and only the first one does."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

from nightly.support import stop

R = TypeVar("R")


class Once(Generic[R]):
    """Does the work for each key once, and gives every caller its value or its error."""

    def __init__(self) -> None:
        self._futures: dict[Hashable, Future[R]] = {}

    def __call__(self, key: Hashable, work: Callable[[], R]) -> R:
        mine: Future[R] = Future()
        if (future := self._futures.setdefault(key, mine)) is mine:
            try:
                mine.set_result(work())
            except BaseException as error:
                mine.set_exception(error)
        return stop.result(future)


class Memo(Generic[R]):
    """Remembers the value for each key. An error stays with the caller that met it, and the next one tries again."""

    def __init__(self) -> None:
        self._values: dict[Hashable, R] = {}
        self._under_way: dict[Hashable, Future[None]] = {}

    def __call__(self, key: Hashable, work: Callable[[], R]) -> R:
        mine: Future[None] = Future()
        while (other := self._under_way.setdefault(key, mine)) is not mine:
            stop.result(other)
        try:
            if key not in self._values:
                self._values[key] = work()
            return self._values[key]
        finally:
            del self._under_way[key]
            mine.set_result(None)
