"""Adds up where a build's time went, over all its tries."""

import contextlib
import time
from collections.abc import Iterable, Iterator

from nightly.engine.progress import StepTime
from nightly.records.record import Step


class StepTimes:
    """The steps of one platform's build on one builder."""

    def __init__(self, prefix: str, listed: list[Step]) -> None:
        """Each step is added to `listed`. The prefix tells the platforms of an image apart."""
        self._prefix, self._listed = prefix, listed
        self._steps: dict[str, Step] = {}

    def add(self, times: Iterable[StepTime]) -> None:
        """Takes one try's steps. What an earlier try ran is cached for the next, but was not for the build."""
        for name, seconds, cached in times:
            if name not in self._steps:
                self._steps[name] = Step(name=self._prefix + name, cached=cached)
                self._listed.append(self._steps[name])
            step = self._steps[name]
            step.seconds = round(step.seconds + seconds, 1)
            step.cached &= cached

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Lists the block as a step, if it takes a second."""
        started = time.monotonic()
        yield
        if (seconds := time.monotonic() - started) >= 1:
            self.add([StepTime(name, seconds, cached=False)])
