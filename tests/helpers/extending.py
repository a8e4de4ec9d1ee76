"""A project that extends a shipped recipe."""

from nightly.config.load import load
from nightly.plan.planner import Planner

TEN_LINES = """\
extends: wheels
registry: ghcr.io/acme/ml
sources:
  fastops: {git: "https://github.com/acme/fastops"}
images:
  nightly-torch-extras:
    sources: [deepspeed, fastops]
    checks:
      mine: {run: pytest /checks, files: tests, lane: gpu}
"""


def signature(file):
    jobs = Planner(load([file]), file.parent / ".nightly").offline().jobs.values()
    return {job.id: (job.build.key, job.tags, [check.definition for check in job.checks]) for job in jobs}
