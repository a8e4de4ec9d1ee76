"""Says where this nightly was installed from, so that the files which `init` writes can install the same one."""

import json
import re
from importlib.metadata import distribution

# Another machine must be able to reach it, and it must hold neither a login nor anything that a shell would read.
_PLAIN_URL = re.compile(r"(?:https?|git|ssh)://(?:git@)?[\w.:-]+/[\w.+/~%-]+", re.ASCII)


def installed_from() -> str:
    """What pip takes to install this very program, or nothing if it came from a local folder, a file or an index."""
    return requirement_of(distribution("nightly").read_text("direct_url.json") or "{}")


def requirement_of(direct_url: str) -> str:
    """Reads the note that installers leave beside a package which came from a URL (PEP 610)."""
    note = json.loads(direct_url)
    url = note.get("url", "")
    if not _PLAIN_URL.fullmatch(url) or "subdirectory" in note:
        return ""
    if checkout := note.get("vcs_info"):
        return f"{checkout['vcs']}+{url}@{checkout['commit_id']}"
    sha256 = note.get("archive_info", {}).get("hashes", {}).get("sha256")
    return f"{url}#sha256={sha256}" if sha256 else url
