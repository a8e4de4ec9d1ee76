"""Describes a build so that a new cache can start from that of the most similar one."""

import re

from nightly.plan.model import Build
from nightly.support.text import fingerprint


def traits(build: Build) -> list[str]:
    """Returns short hashes of the words in a build's cell, bases and args, such as `ubuntu24.04`."""
    named = [("cell", build.first_cell), *build.bases.items(), *build.inputs.bases.items(), *build.image.args.items()]
    return sorted({fingerprint([name, word], 6) for name, text in named for word in re.findall(r"[\w.]+", text)})
