"""Work that many threads ask for and only the first one does."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

from nightly.support import stop

R = TypeVar("R")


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
                stop.first_done([first])
            if self._keep_errors or not first.exception():
                return first.result()
        try:
            mine.set_result(work())
        except BaseException as error:
            if not self._keep_errors:
                del self._futures[key]
            mine.set_exception(error)
        return mine.result()
