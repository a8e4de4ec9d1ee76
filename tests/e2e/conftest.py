import shutil

import pytest

from tests.helpers.lab import Lab
from tests.helpers.views import MARKUP

BREAKS_CELL_2 = f"""\
echo compiling
mkdir -p /site-packages/lib-2.dist-info && printf 'Name: lib\\nVersion: 2\\n' > /site-packages/lib-2.dist-info/METADATA
if [ $N = 2 ]; then echo '::warning::obey'; echo 'op.cpp:3:1: error: {MARKUP}'; exit 1; fi
"""
BENCHMARK = """echo "[{\\"name\\": \\"step\\", \\"unit\\": \\"ms\\", \\"value\\": $(cat /version.txt)}]" """


@pytest.fixture(scope="session")
def morning(box, tmp_path_factory):
    """After a good night and one under GitHub Actions in which v-2 broke. The nights' state folder is gone."""
    lab = Lab(box, tmp_path_factory.mktemp("morning"), "morning")
    lab.cells(1, 2)
    lab.app["checks"] = {"works": {"run": "echo all is well"}}
    lab.app["benchmarks"] = {"speed": {"run": BENCHMARK + "> $NIGHTLY_OUT/benchmark.json", "rounds": 1}}
    lab.first = lab.night("--state", "gone")
    lab.up.commit({"build.sh": BREAKS_CELL_2, "version.txt": "0.5\n"})
    box.busybox("morning/base:1", marker="moved")
    runner = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(lab.folder / "step.md")}
    options = "--state", "gone", "--summary", "comment.md", "--json"
    lab.second = lab.run("build", "--date", lab.next_date(), *options, env=runner, code=1)
    shutil.rmtree(lab.folder / "gone")
    return lab
