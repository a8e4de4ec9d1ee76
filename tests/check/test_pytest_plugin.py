"""The shipped plugin, in real pytest. The ids that it is given come from pytest's own JUnit file."""

import os
import shutil
import subprocess
import sys

import pytest

from nightly.check import junit, pytest_plugin

TESTS = """
import pytest

@pytest.mark.parametrize("value", ["a::b", "x/y.py", "two words", "[1]", "ü", "new\\nline", "\\x07"])
def test_values(value): ...

class TestOuter:
    def test_one(self): ...
    class TestInner:
        def test_one(self): ...
"""


@pytest.mark.parametrize("options", [[], ["--junit-prefix=own.name", "--numprocesses=1", "-pxdist.plugin"]])
def test_only_the_listed_tests_run_and_other_modules_are_not_imported(tmp_path, options):
    (tmp_path / "suite/deep").mkdir(parents=True)
    (tmp_path / "suite/deep/test_a.py").write_text(TESTS, encoding="utf-8")
    shutil.copy(pytest_plugin.__file__, tmp_path / "nightly_tests.py")

    def run(**variables):
        command = [sys.executable, "-m", "pytest", "-p", "nightly_tests", "suite", "--junitxml=out/r.xml", *options]
        env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables}
        subprocess.run(command, cwd=tmp_path, env=env, check=True, capture_output=True)
        return junit.read(tmp_path / "out").passed

    every = run()
    wanted = {test for test in every if not test.endswith(("TestOuter::test_one", "[two words]"))}
    (tmp_path / "ids").write_text("".join(f"{test}\n" for test in wanted), encoding="utf-8")
    (tmp_path / "suite/test_slow_to_import.py").write_text("raise SystemError")
    assert (len(every), len(wanted)) == (9, 7)
    assert run(NIGHTLY_TESTS=str(tmp_path / "ids")) == wanted
