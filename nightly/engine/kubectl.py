"""Asks Kubernetes through kubectl, and so with the user's own kubeconfig and logins."""

import json
import os
from dataclasses import dataclass
from typing import Any

from nightly.support import process
from nightly.support.errors import CannotRun, TransientError

# kubectl tells the kind of an error only in words. These do not pass by themselves.
_LASTING = ("(Forbidden)", "(Invalid)", "(BadRequest)", "(NotFound)", "is invalid", "error: ", "Error in configuration")
_PASSING = ("exceeded quota", "connection refused", "timeout", "unable to handle the request")


@dataclass(frozen=True)
class Kubectl:
    """One namespace of one cluster. What is not given is the kubeconfig's own."""

    context: str | None = None
    namespace: str | None = None
    kubeconfig: str | None = None  # as the variable KUBECONFIG takes it

    @property
    def command(self) -> list[str]:
        """The start of a command line."""
        chosen = {"context": self.context, "namespace": self.namespace}
        return ["kubectl", *(f"--{name}={value}" for name, value in chosen.items() if value)]

    @property
    def variables(self) -> dict[str, str]:
        """What to add to the environment."""
        return {"KUBECONFIG": self.kubeconfig} if self.kubeconfig else {}

    def __call__(self, *arguments: str, given: object = None) -> bytes:
        """Runs kubectl, with `given` as JSON on its input. It raises CannotRun, or TransientError if that may pass."""
        data = json.dumps(given, default=str).encode()
        done = process.run([*self.command, *arguments], stdin=data, env=os.environ | self.variables)
        if not done.code:
            return done.out
        lasts = any(words in done.err for words in _LASTING) and not any(words in done.err for words in _PASSING)
        raise (CannotRun if lasts else TransientError)(f"Kubernetes says: {done.complaint}")

    def get(self, kinds: str, selector: str) -> list[dict[str, Any]]:
        """The objects of these kinds that an option such as --selector=a=b chooses."""
        return list(json.loads(self("get", kinds, selector, "--output=json"))["items"])
