"""Lanes: how many checks run at once, and which GPU each gets."""

import contextlib
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from nightly.support import stop

DEFAULT_SLOTS = 2


class Lanes:
    """Serves each lane's checks in their order. A GPU serves one check at a time, even if two lanes name it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queues: dict[str, deque[object]] = defaultdict(deque)
        self._used: dict[str, int] = defaultdict(int)
        self._busy_gpus: set[str | None] = set()

    @contextlib.contextmanager
    def hold(self, lane: str, slots: int | None, gpus: Sequence[str], alone: bool) -> Iterator[str | None]:
        """Waits for a slot, or for all of the lane's if `alone`, and yields the GPU to use."""
        slots = slots or len(gpus) or DEFAULT_SLOTS
        taken = slots if alone else 1
        queue, ticket = self._queues[lane], object()
        with self._changed:
            queue.append(ticket)
            try:
                while True:
                    stop.check()
                    gpu = next((gpu for gpu in gpus if gpu not in self._busy_gpus), None)
                    if queue[0] is ticket and self._used[lane] + taken <= slots and (gpu or not gpus):
                        break
                    self._changed.wait(stop.TICK * 5)
            finally:
                queue.remove(ticket)
                self._changed.notify_all()
            self._used[lane] += taken
            self._busy_gpus.add(gpu)
        try:
            yield gpu
        finally:
            with self._changed:
                self._used[lane] -= taken
                self._busy_gpus.discard(gpu)
                self._changed.notify_all()
