"""Threads and time that follow from a seed: each thread is a greenlet, and waiting moves a clock on."""

import contextlib
import contextvars
import heapq
import itertools
import random
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TypeVar
from unittest import mock

import greenlet  # type: ignore[import-untyped]

from nightly.support import clock, stop

R = TypeVar("R")
START = datetime(2026, 1, 1, tzinfo=UTC)


class Killed(BaseException):
    """Unwinds the threads of a process that was killed."""


@dataclass
class Process:
    """One call of nightly, on a machine of its own."""

    skew: timedelta = timedelta()
    dies_at: float = float("inf")


_process: contextvars.ContextVar[Process] = contextvars.ContextVar("process")


class World:
    """Runs one thread at a time, always the one whose wait ends first."""

    def __init__(self, dice: random.Random) -> None:
        self.seconds, self._dice = 0.0, dice
        self._due: list[tuple[float, int, list[greenlet.greenlet]]] = []
        self._order = itertools.count()
        self._main = greenlet.getcurrent()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Has nightly use this world's threads, time and random names."""
        with (
            mock.patch.multiple(stop, spawn=self.spawn, first_done=self.first_done, sleep=self.sleep),
            mock.patch.object(clock, "system_time", lambda: self.now() + _process.get(Process()).skew),
            mock.patch.object(time, "monotonic", lambda: self.seconds),
            mock.patch.object(uuid, "uuid4", lambda: uuid.UUID(int=self._dice.getrandbits(128))),
        ):
            yield

    def now(self) -> datetime:
        """The true time."""
        return START + timedelta(seconds=self.seconds)

    def start(self, process: Process, delay: float, work: Callable[[], R]) -> Future[R]:
        """Starts a process after so many seconds."""

        def run() -> R:
            _process.set(process)
            self.sleep(delay)
            return work()

        return self.spawn(run)

    def run(self) -> None:
        """Goes on until every thread has ended."""
        while self._due:
            when, _, ticket = heapq.heappop(self._due)
            if ticket:
                self.seconds = when
                ticket.pop().switch()

    def check_alive(self) -> None:
        """Ends the calling thread if its process has been killed."""
        if self.seconds >= _process.get(Process()).dies_at:
            raise Killed

    def spawn(self, work: Callable[[], R]) -> Future[R]:
        """Stands in for `stop.spawn`."""
        future: Future[R] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        thread = greenlet.greenlet(run, self._main)
        thread.gr_context = contextvars.copy_context()
        self._wake([thread], 0)
        return future

    def sleep(self, seconds: float) -> None:
        """Stands in for `stop.sleep`."""
        self.check_alive()
        self._wake([greenlet.getcurrent()], seconds)
        self._main.switch()

    def first_done(self, futures: Collection[Future[R]], timeout: float = float("inf")) -> list[Future[R]]:
        """Stands in for `stop.first_done`."""
        self.check_alive()
        if not any(future.done() for future in futures):
            ticket = [greenlet.getcurrent()]  # whichever event comes first takes the thread out of it
            for future in futures:
                future.add_done_callback(lambda _: self._wake(ticket, 0))
            if timeout < float("inf"):
                self._wake(ticket, max(0, timeout))
            self._main.switch()
            self.check_alive()
        return [future for future in futures if future.done()]

    def _wake(self, ticket: list[greenlet.greenlet], seconds: float) -> None:
        heapq.heappush(self._due, (self.seconds + seconds, next(self._order), ticket))
