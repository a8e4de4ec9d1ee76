import shlex

import pytest

from tests.helpers.views import MARKUP


@pytest.mark.smoke
def test_status(morning, tmp_path):
    table = morning.run("status", "--registry", morning.registry, "--max-age", "36500d", cwd=tmp_path).stdout
    grid, problems, advice = table.split("\n\n")
    assert problems.startswith("app in v-2 failed") and problems.endswith(MARKUP)
    assert MARKUP in morning.run(*shlex.split(advice.splitlines()[1])[1:], cwd=tmp_path).stdout
    header, one, two = (line.split() for line in grid.splitlines())
    assert header[:4] == ["CELL", "26010105", "26010205", "AGE"]
    assert one[:3] == ["v-1", "built", "built"] and one[-1] == f"{morning.registry}/app:v-1-26010205"
    assert two[:3] == ["v-2", "built", "failed"] and two[-1] == f"{morning.registry}/app:v-2-26010105"

    between = morning.json("status")["cells"][0]["age_seconds"] + 12 * 3600
    stale = morning.run("status", "--max-age", f"{between:.0f}s", code=1)
    assert stale.stderr.endswith(": v-2\n")
