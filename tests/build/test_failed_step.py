"""Which instruction BuildKit's name of a step means, and the line that runs it again."""

import subprocess
from types import SimpleNamespace

import pytest

from nightly.build.failed_step import FailedStep
from nightly.support.errors import UsageError

DOCKERFILE = """\
FROM base
RUN make
FROM base AS Second
ARG GOAL
RUN make
RUN make $GOAL
RUN make
COPY a /
"""


def find(dockerfile, step, is_edited=False):
    build = SimpleNamespace(dockerfile=dockerfile.encode(), image=SimpleNamespace(args={}))
    return FailedStep.find(build, "linux/amd64", step, is_edited=is_edited)


@pytest.mark.parametrize(
    ("step", "line"),
    [
        ("[stage-0 1/2] RUN make", 2),
        ("[second 1/5] RUN make", 5),
        ("[second  2/15] RUN make all", 6),
        ("[linux/amd64->arm64 second 3/5] RUN make", 7),
        ("[second 4/5] COPY a /", 8),
        ("[second 9/9] COPY a /", 8),  # after the base's ONBUILD steps
    ],
)
def test_a_step_is_found_among_its_twins(step, line):
    assert find(DOCKERFILE, step).instruction.lines.stop == line


@pytest.mark.parametrize("step", ["", "exporting to image", "[context base] load metadata", "[gone 1/2] RUN make"])
def test_what_is_no_step_of_the_dockerfile_is_refused(step):
    with pytest.raises(UsageError):
        find(DOCKERFILE, step)


@pytest.mark.parametrize(
    "run",
    [
        "--mount=type=tmpfs,target=/a \\\n  echo 'it works'",
        '["echo", "it works"]',
        "<<END\necho it works\nEND\n# a comment",
        "cat <<'END'\nit works\nEND",
        "<<END\n#!/usr/bin/env python3\nprint('it works')\nEND",
    ],
)
def test_every_form_of_run_can_be_run_again(run):
    command = find(f"FROM base\nRUN {run}\nUSER 1\n", "[1/2] RUN").command(["/bin/sh", "-c"])
    assert subprocess.run(["sh", "-c", command], capture_output=True, text=True).stdout == "it works\n"
