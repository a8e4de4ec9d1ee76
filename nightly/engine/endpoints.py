"""The Docker engines that a buildx builder runs on."""

import re

from nightly.support import process


def docker_endpoints(builder: str) -> list[str]:
    """Lists an address or a context's name for each node. The drivers `remote` and `kubernetes` have no engine."""
    _, said = process.capture(["docker", "buildx", "inspect", builder])
    has_engine = re.search(r"^Driver: +docker(-container)?$", said, re.MULTILINE)
    return re.findall(r"^Endpoint: +(\S+)$", said, re.MULTILINE) if has_engine else []
