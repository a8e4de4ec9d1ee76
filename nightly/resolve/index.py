"""Finds and unpacks a project's sdist on a simple package index."""

import configparser
import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from pypi_simple import ACCEPT_JSON_PREFERRED, PYPI_SIMPLE_ENDPOINT, DistributionPackage, ProjectPage

from nightly.config.lock import LockedSource
from nightly.config.model import Source
from nightly.store.registry import digest_of
from nightly.support import web
from nightly.support.errors import NightlyError
from nightly.support.files import unpack
from nightly.support.retry import retrying
from nightly.support.secrets import without_credentials


def index_url(source: Source) -> str:
    """The source's own index, else the one that pip is set to use."""
    settings = configparser.ConfigParser(interpolation=None, strict=False)
    user = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config") / "pip/pip.conf"
    files = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", user, f"{sys.prefix}/pip.conf"]
    settings.read([*(os.path.expanduser(str(file)) for file in files), os.environ.get("PIP_CONFIG_FILE", "")])
    configured = settings.get("global", "index-url", fallback=PYPI_SIMPLE_ENDPOINT)
    return source.index or os.environ.get("PIP_INDEX_URL") or configured


def _get(source: Source, url: str, path: Path | None = None) -> web.Reply:
    index = index_url(source)
    clean = without_credentials(index)
    if urlsplit(url)[:2] == urlsplit(clean)[:2]:
        url = urlsplit(url)._replace(netloc=urlsplit(index).netloc).geturl()
    if path:
        with path.open("wb") as file:
            reply = retrying(lambda: web.send("GET", url, file, headers={"Accept-Encoding": "identity"}))
    else:
        reply = retrying(lambda: web.send("GET", url, headers={"Accept": ACCEPT_JSON_PREFERRED}))
    if not reply.ok:
        raise NightlyError(f"{without_credentials(url)} answered HTTP {reply.status}; check the name and the index")
    return reply


def _sdists(source: Source, project: str) -> dict[Version, DistributionPackage]:
    reply = _get(source, f"{without_credentials(index_url(source)).rstrip('/')}/{canonicalize_name(project)}/")
    base = without_credentials(reply.url)
    try:
        if "json" in reply.headers.get("Content-Type", ""):
            page = ProjectPage.from_json_data(json.loads(reply.body), base)
        else:
            page = ProjectPage.from_html(project, reply.body, base)
    except ValueError:
        raise NightlyError(f"{base} is not a page of a simple package index") from None
    found = {}
    for package in page.packages:
        try:
            if package.package_type == "sdist" and ".tar" in package.filename:
                found[Version(package.version or "")] = package
        except InvalidVersion:
            continue
    return found


def resolve(source: Source, wanted: str | None) -> LockedSource:
    project = source.pypi or ""
    exact = bool(wanted and wanted[0].isalnum())
    try:
        allowed = SpecifierSet(f"=={wanted}" if exact else wanted or "")
    except InvalidSpecifier:
        raise NightlyError(f"{wanted!r} is neither a version nor a range such as >=1,<2") from None
    sdists = _sdists(source, project)
    fitting = [
        version
        for version, package in sdists.items()
        if allowed.contains(version, prereleases=source.pre or exact) and (exact or not package.is_yanked)
    ]
    if not fitting:
        raise NightlyError(f"the index has no sdist of {project}{allowed}; see `version` and `pre`, or use git")
    package = sdists[max(fitting)]
    url = without_credentials(package.url)
    if not (sha256 := package.digests.get("sha256")):
        with tempfile.NamedTemporaryFile() as file:
            _get(source, url, Path(file.name))
            sha256 = digest_of(Path(file.name))[7:]
    return LockedSource(pypi=project, url=url, commit=sha256.lower(), version=str(max(fitting)))


def download(source: Source, locked: LockedSource, into: Path) -> None:
    with tempfile.NamedTemporaryFile() as file:
        _get(source, locked.url or "", Path(file.name))
        if digest_of(Path(file.name))[7:] != locked.commit:
            raise NightlyError(f"the sdist of {locked.pypi} {locked.version} does not have the locked SHA-256")
        try:
            with tarfile.open(file.name) as archive:
                unpack(archive, into)
        except (tarfile.TarError, EOFError) as error:
            raise NightlyError(f"cannot unpack the sdist of {locked.pypi} {locked.version}: {error}") from None
