"""Runs the commands of docs/first-night.md, and compares what they print with what the page shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.helpers import ROOT

PAGE = ROOT / "docs/first-night.md"
EXAMPLE_REGISTRY = "ghcr.io/acme/ml"


def shows(output, shown):
    """In the page, `…` stands for any text, and columns may be wider or narrower."""
    pattern = ".*".join(re.escape(" ".join(part.split())) for part in shown.split("…"))
    return re.search(pattern, " ".join(output.split()))


@pytest.mark.smoke
def test_the_first_night(box, tmp_path):
    # The sandbox has neither Docker Hub nor a network for build steps.
    sandbox = tmp_path / "sandbox.yml"
    sandbox.write_text(f"build: {{network: none}}\nimages: {{hello: {{bases: {{busybox: '{box.busybox()}'}}}}}}\n")
    identity = {f"GIT_{role}_{part}": "a" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}
    path = f"{Path(sys.executable).parent}{os.pathsep}{box.env['PATH']}"
    env = box.env | identity | {"PATH": path, "NIGHTLY_CONFIG": f"nightly.yml:{sandbox}"}
    page = PAGE.read_text(encoding="utf-8").replace(EXAMPLE_REGISTRY, f"{box.registry}/first-night")
    assert set(re.findall(r"--registry ([^/\s]+)/", page)) == {box.registry}

    blocks = [token for token in MarkdownIt().parse(page) if token.type == "fence"]
    assert {block.info for block in blocks} == {"sh", "text"}
    folder, output = tmp_path, ""
    for block in blocks:
        if block.info == "text":
            assert shows(output, block.content), f"the page shows\n{block.content}\nbut the command printed\n{output}"
            continue
        done = subprocess.run(["sh", "-ec", block.content], cwd=folder, env=env, capture_output=True, text=True)
        code = re.search(r"# ends with exit code (\d+)", block.content)
        assert done.returncode == (int(code[1]) if code else 0), block.content + done.stdout + done.stderr
        assert ("warning" in done.stderr) == ("# warns" in block.content), block.content + done.stderr
        folder, output = tmp_path / "first-night", done.stdout
