import pytest

from nightly.records.record import CheckResult, Failure
from nightly.report.problems import find_problems
from tests.helpers.records import ERROR, failed, result


def rejected(cell, excerpt):
    check = CheckResult(name="tests", status="failed", rejects=True, reason="exit code 1", excerpt=excerpt)
    return result(cell, status="rejected", digest=cell, checks=[check])


def test_timeouts_at_different_steps_are_different_problems():
    failures = [Failure(cause="timeout", step=step) for step in ("[2/3] RUN a", "[3/3] RUN b", "[3/3] RUN c")]
    results = [result(cell, status="failed", failure=one) for cell, one in zip("xyz", failures, strict=True)]
    assert [problem.cells for problem in find_problems(results)] == [["x"], ["y", "z"]]


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([failed("a", excerpt=f"{ERROR}\nBuilding x.o"), failed("b", excerpt=f"{ERROR}\nBuilding y.o")], ["ab"]),
        ([failed("a"), failed("b", "other.cu(1): error", "other.cu(1): error")], ["a", "b"]),
        ([failed("a", "stop (exit code: 2)", "no zlib\nstop"), failed("b", "stop (exit code: 2)", "stop")], ["a", "b"]),
        ([failed("a", "killed", "at x.o", "memory"), failed("b", "killed", "at y.o", "memory")], ["ab"]),
        ([rejected("x", "test_3 failed in 1.25s"), rejected("y", "test_3 failed in 11.02s")], ["xy"]),
        ([rejected("x", "test_3 failed"), rejected("y", "test_4 failed")], ["x", "y"]),
    ],
)
def test_only_equal_failures_are_joined(results, expected):
    assert ["".join(problem.cells) for problem in find_problems(results)] == expected
