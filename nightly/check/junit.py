"""Reads the JUnit files that a check leaves: which tests passed, and which failed."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from xml.parsers import expat

from nightly.records.record import TestCounts
from nightly.support.secrets import redact
from nightly.support.text import fingerprint, printable

MOST_TESTS = 500_000
_LONGEST_ID, _LONGEST_MESSAGE = 2000, 200


@dataclass
class TestRun:
    """What one run of a check has reported. A test that is reported twice, as by two nodes, has its worst result."""

    counts: TestCounts = field(default_factory=TestCounts)
    passed: set[str] = field(default_factory=set)
    skipped: set[str] = field(default_factory=set)
    failed: dict[str, str] = field(default_factory=dict)  # each with its message
    failing_nodes: set[int] = field(default_factory=set)
    files: int = 0
    problem: str = ""  # why some of it could not be read

    def add(self, test: str, result: str, message: str) -> None:
        """Takes a test that has `passed`, `failed` or was `skipped`."""
        if result == "failed":
            self.failed.setdefault(test, message)
            self.passed.discard(test)
        elif test not in self.failed:
            (self.passed if result == "passed" else self.skipped).add(test)

    def reports(self, test: str) -> bool:
        """Whether the test has any result."""
        return test in self.passed or test in self.failed or test in self.skipped


class _NotJUnit(Exception):
    """The file is XML of another kind, such as a report of coverage."""


class _TooMany(Exception):
    """The run has more than MOST_TESTS."""


def read(folder: Path) -> TestRun:
    """Adds up the JUnit files in a check's $NIGHTLY_OUT, where node N has the folder node-N."""
    run = TestRun()
    for path in sorted(filter(Path.is_file, folder.rglob("*.xml"))):
        name = path.relative_to(folder).as_posix()
        node = re.match(r"node-(\d+)/", name)
        reader = _FileReader(run, int(node[1]) if node else 0)
        try:
            reader.read(path)
        except _NotJUnit:
            continue
        except _TooMany:
            run.problem = f"it reports over {MOST_TESTS:,} tests, which is the limit; split it into several checks"
            break
        except (expat.ExpatError, OSError) as error:
            if reader.is_junit or not path.stat().st_size:
                run.problem = f"{_as_text(name)} is cut short or damaged ({error})"
        except (ValueError, LookupError) as error:  # an encoding that the parser lacks
            run.problem = f"{_as_text(name)} cannot be read: {error}; write it as UTF-8"
    return run


class _FileReader:
    """Keeps no tree and no text, since the output of a large suite's failures runs to hundreds of megabytes."""

    def __init__(self, run: TestRun, node: int) -> None:
        self._run, self._node = run, node
        self.is_junit = False
        self._test = ""
        self._children: dict[str, str] = {}  # of the open testcase, each with its message

    def read(self, path: Path) -> None:
        parser = expat.ParserCreate()
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        with path.open("rb") as file:
            parser.ParseFile(file)

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        if not self.is_junit:
            if tag not in ("testsuite", "testsuites"):
                raise _NotJUnit
            self.is_junit = True
            self._run.files += 1
        if tag == "testcase":
            self._test, self._children = _test_id(attributes), {}
        else:
            self._children.setdefault(tag, attributes.get("message", ""))

    def _end(self, tag: str) -> None:
        if tag != "testcase":
            return
        run, counts, children = self._run, self._run.counts, self._children
        if counts.tests == MOST_TESTS:
            raise _TooMany
        counts.tests += 1
        if not children:  # by far the most common, and pydantic's fields are slow to set
            run.add(self._test, "passed", "")
            return
        counts.failures += "failure" in children
        counts.errors += "error" in children
        counts.skipped += "skipped" in children
        message = children.get("failure", children.get("error"))
        if message is None:
            run.add(self._test, "skipped" if "skipped" in children else "passed", "")
        else:
            run.add(self._test, "failed", _as_text(message.partition("\n")[0])[:_LONGEST_MESSAGE])
            run.failing_nodes.add(self._node)


def _test_id(attributes: dict[str, str]) -> str:
    test = _as_text("::".join(filter(None, (attributes.get("classname"), attributes.get("name"))))) or "(no name)"
    return test if len(test) <= _LONGEST_ID else f"{test[:_LONGEST_ID]}...{fingerprint(test, 8)}"


def _as_text(text: str) -> str:
    """One line, with no secret and nothing that a terminal would act on."""
    return redact(printable(text)).replace("\n", "\\n")
