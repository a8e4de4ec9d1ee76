"""A pytest plugin that runs only the tests that $NIGHTLY_TESTS lists, and all of them where that is not set.

A check with `fail-on: new-failures` finds this file as /nightly-tests/nightly_tests.py. It runs in the image's Python,
with pytest 7 or newer, and nightly itself never imports it.
"""

from __future__ import annotations

import functools
import itertools
import os
from pathlib import Path

import pytest
from _pytest.junitxml import bin_xml_escape, mangle_test_address  # so that the ids are those of the JUnit file


@functools.cache
def _wanted() -> frozenset[str]:
    path = os.environ.get("NIGHTLY_TESTS")
    return frozenset(filter(None, Path(path).read_text(encoding="utf-8").split("\n")) if path else ())


@functools.cache
def _modules() -> frozenset[str]:
    """Each dotted name that a wanted id starts with."""
    names: set[str] = set()
    for test in _wanted():
        parts = test.partition("[")[0].replace("::", ".").split(".")
        names.update(itertools.accumulate(parts, "{}.{}".format))
    return frozenset(names)


def _names(config: pytest.Config, address: str) -> list[str]:
    prefix = config.getoption("junitprefix", None)
    return [*([prefix] if prefix else []), *mangle_test_address(address)]


def _id(item: pytest.Item) -> str:
    *classes, name = _names(item.config, item.nodeid)
    return f"{'.'.join(classes)}::{bin_xml_escape(name)}"


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """Importing every module of a large suite can take longer than the few tests do."""
    is_module = collection_path.suffix == ".py" and collection_path.name != "__init__.py"
    if not (_wanted() and is_module and config.rootpath in collection_path.parents):
        return None
    address = collection_path.relative_to(config.rootpath).as_posix()
    return None if ".".join(_names(config, address)) in _modules() else True


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Deselects the tests that are not listed."""
    if _wanted():
        config.hook.pytest_deselected(items=[item for item in items if _id(item) not in _wanted()])
        items[:] = [item for item in items if _id(item) in _wanted()]
