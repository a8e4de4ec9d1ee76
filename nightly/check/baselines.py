"""Stores which of a check's tests passed and failed in an image, for the images that will be compared with it.

These lists can be long, so they are no part of a night's record, and only a check that runs reads them.
"""

import base64
import zlib
from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple

from nightly.check.junit import TestRun
from nightly.plan.model import PlannedCheck
from nightly.records import kinds
from nightly.records.kinds import TestList
from nightly.records.records import Records


class Baseline(NamedTuple):
    """What tonight's tests are compared with."""

    image: str | None = None  # the digest in which they ran, and can run again
    passed: Set[str] = frozenset()
    failed: Set[str] = frozenset()
    definition: str = ""  # that the check had then


@dataclass(frozen=True)
class Baselines:
    """The lists of one check on one platform. They go by its name, and so outlive an edit."""

    records: Records
    check: PlannedCheck
    platform: str | None

    def _id(self, digest: str) -> str:
        return kinds.verdict_id(digest, self.check.name, self.platform, is_benchmark=False)

    def load(self, last_good: str | None) -> Baseline:
        """The lists of a real night's image. They are empty if the check has not run there."""
        stored = self.records.scoped("").read(kinds.TESTS, self._id(last_good)) if last_good else None
        if not stored:
            return Baseline(last_good)
        return Baseline(stored.image, _unpacked(stored.passed), _unpacked(stored.failed), stored.definition)

    def save(self, digest: str, run: TestRun) -> None:
        """Stores a run of the whole suite."""
        self._write(digest, Baseline(digest, run.passed, run.failed.keys(), self.check.planned_definition))

    def hand_on(self, digest: str, last_good: str | None) -> None:
        """An image that is tagged untested must not make its own failures known, so it takes the last lists."""
        if not self.records.read(kinds.TESTS, self._id(digest)):
            self._write(digest, self.load(last_good))

    def _write(self, digest: str, lists: Baseline) -> None:
        if self.records.scope or self.check.tests:  # neither a scope's image nor a trial is the last good one
            return
        passed, failed = _packed(lists.passed), _packed(lists.failed)
        stored = TestList(image=lists.image, definition=lists.definition, passed=passed, failed=failed)
        self.records.write(kinds.TESTS, self._id(digest), stored)


def _packed(tests: Set[str]) -> str:
    return base64.b64encode(zlib.compress("\n".join(sorted(tests)).encode(), 3)).decode()


def _unpacked(text: str) -> set[str]:
    return set(zlib.decompress(base64.b64decode(text)).decode().split("\n")) - {""}
