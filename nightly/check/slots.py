"""The queue in which checks wait for a place in their lane, and for GPUs."""

import contextlib
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from nightly.engine.gpus import may_be_same
from nightly.support import stop

DEFAULT_SLOTS = 2


class Slots:
    """Serves each lane's checks in their order. A GPU serves one check at a time, even if two lanes name it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queues: dict[str, deque[object]] = defaultdict(deque)
        self._used: dict[str, int] = defaultdict(int)
        self._busy_gpus: set[str] = set()

    @contextlib.contextmanager
    def hold(
        self, lane: str, slots: int | None, gpus: Sequence[str] = (), count: int = 0, *, alone: bool = False
    ) -> Iterator[list[str]]:
        """Waits for a slot, or for all of the lane's if `alone`, and yields `count` of the GPUs."""
        slots = slots or len(gpus) or DEFAULT_SLOTS
        taken = slots if alone else 1
        queue, ticket = self._queues[lane], object()
        with self._changed:
            queue.append(ticket)
            try:
                while True:
                    stop.check()
                    chosen = list(filter(self._is_free, gpus))[:count]
                    if queue[0] is ticket and self._used[lane] + taken <= slots and len(chosen) == count:
                        break
                    self._changed.wait(stop.TICK * 5)
            finally:
                queue.remove(ticket)
                self._changed.notify_all()
            self._used[lane] += taken
            self._busy_gpus.update(chosen)
        try:
            yield chosen
        finally:
            with self._changed:
                self._used[lane] -= taken
                self._busy_gpus.difference_update(chosen)
                self._changed.notify_all()

    def _is_free(self, gpu: str) -> bool:
        return not any(may_be_same(gpu, busy) for busy in self._busy_gpus)
