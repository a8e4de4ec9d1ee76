"""Image references, by the rules of the OCI distribution specification."""

import ipaddress
import re
from typing import NamedTuple

HUB = "docker.io"
TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
REPOSITORY = re.compile(rf"{_PART}(?:/{_PART})*")
_HOST = re.compile(r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9a-fA-F:]+\])(?::\d+)?")


class Reference(NamedTuple):
    """The parts of an image reference such as `registry.example/team/name:tag@sha256:...`."""

    host: str
    repository: str
    tag: str
    digest: str

    @classmethod
    def parse(cls, text: str) -> "Reference":
        """Splits a reference and fills in Docker's defaults. Raises ValueError if it is not valid."""
        name, at, digest = text.partition("@")
        host, slash, path = name.partition("/")
        if not (slash and (re.search(r"[.:]", host) or host == "localhost")):
            host, path = HUB, name
        repository, colon, tag = path.partition(":")
        if host == HUB and "/" not in repository:
            repository = f"library/{repository}"
        if not (
            _HOST.fullmatch(host)
            and len(host) + len(repository) < 255
            and REPOSITORY.fullmatch(repository)
            and (TAG.fullmatch(tag) or not colon)
            and (DIGEST.fullmatch(digest) or not at)
        ):
            raise ValueError(f"{text!r} is not an image reference such as registry.example/team/name:tag")
        return cls(host, repository, tag or "latest", digest)

    def pinned(self, digest: str) -> str:
        """Returns the reference to this digest in the same repository."""
        return f"{self.host}/{self.repository}@{digest}"


def tag_of(reference: str) -> str:
    """The tag of a reference that ends in one."""
    return reference.rpartition(":")[2]


def platform_fields(platform: str) -> dict[str, str]:
    """A platform such as linux/arm/v7, as an index or an image's configuration spells it."""
    return dict(zip(("os", "architecture", "variant"), platform.split("/"), strict=False))


def is_loopback(host: str) -> bool:
    """Says whether a host, with or without a port, is this machine."""
    name = re.sub(r":\d+$", "", host).strip("[]")
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"
