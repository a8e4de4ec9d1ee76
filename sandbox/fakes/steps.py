"""Counts the build steps that really run, by having each one call home."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from sandbox.fakes import httpd


@dataclass
class Steps:
    address: str = ""
    ran: list[str] = field(default_factory=list)
    unavailable: int = 0
    """This many calls get a 503."""
    held: dict[str, threading.Event] = field(default_factory=dict)
    """A call of such a name is not answered before its event."""

    def call(self, name: str) -> str:
        """A shell command for a busybox step on the host's network."""
        return f'wget -q -Y off -O /dev/null "http://{self.address}/{name}"'

    def respond(self, request: httpd.Request) -> httpd.Answer:
        self.ran.append(name := request.path[1:])
        if gate := self.held.get(name):
            gate.wait()
        self.unavailable -= (refused := self.unavailable > 0)
        return httpd.Answer(503 if refused else 200)


@contextlib.contextmanager
def counting() -> Iterator[Steps]:
    steps = Steps()
    with httpd.serve(steps.respond) as steps.address:
        try:
            yield steps
        finally:
            for gate in steps.held.values():
                gate.set()
