"""Follows a page of the manual as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

from markdown_it import MarkdownIt

from tests.helpers import ROOT

EXAMPLE_REGISTRY = "ghcr.io/acme/ml"


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def blocks(text, *kinds):
    return [token for token in MarkdownIt().parse(text) if token.type == "fence" and token.info in kinds]


def section(text, heading):
    """What lies between a heading and the next of its level."""
    return text.split(f"\n## {heading}\n")[1].partition("\n## ")[0]


def shows(output, shown):
    """In a page, `…` stands for any text, and columns may be wider or narrower."""
    pattern = ".*".join(re.escape(" ".join(part.split())) for part in shown.split("…"))
    return re.search(pattern, " ".join(output.split()))


def readers_env(env, programs=Path(sys.executable).parent):
    """With `nightly` on the PATH, and a name for git."""
    identity = {f"GIT_{role}_{part}": "a" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}
    return env | identity | {"PATH": f"{programs}{os.pathsep}{env['PATH']}"}


def follow(text, folder, env, prefix=(), *, is_quiet=False):
    """Runs each `sh` block where the last left off, and compares each `text` block with what was printed before it.

    A block's comment says if it `# ends with exit code N`. If the page `is_quiet`, it also says if it `# warns`.
    """
    output = ""
    for block in blocks(text, "sh", "text"):
        if block.info == "text":
            assert shows(output, block.content), f"the page shows\n{block.content}\nbut the command printed\n{output}"
            continue
        command = [*prefix, "sh", "-ec", block.content]
        done = subprocess.run(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        said = block.content + done.stdout + done.stderr
        code = re.search(r"# ends with exit code (\d+)", block.content)
        assert done.returncode == (int(code[1]) if code else 0), said
        assert not is_quiet or ("warning" in done.stderr) == ("# warns" in block.content), said
        output = done.stdout
        if entered := re.search(r"&& cd (\S+)", block.content):
            folder /= entered[1]
    return output
