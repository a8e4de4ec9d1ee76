"""Finds a project's sdist where pip would, and unpacks it."""

import configparser
import contextlib
import json
import os
import platform
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from pypi_simple import ACCEPT_JSON_PREFERRED, PYPI_SIMPLE_ENDPOINT, DistributionPackage, Link, ProjectPage

from nightly.config.lock import LockedSource
from nightly.config.model import Source
from nightly.registry.repository import digest_of
from nightly.support import web
from nightly.support.errors import NightlyError
from nightly.support.files import unpack
from nightly.support.retry import retrying
from nightly.support.secrets import without_credentials
from nightly.support.text import printable


@dataclass(frozen=True)
class PipSettings:
    """The settings that `pip download` would have, by their names in pip.conf."""

    values: dict[str, str]

    @classmethod
    def read(cls) -> "PipSettings":
        """Later files win, `[install]` and `[download]` win over `[global]`, and PIP_* variables over all."""
        parser = configparser.RawConfigParser(strict=False)
        parser.optionxform = _name  # type: ignore[method-assign,assignment]
        try:
            parser.read(_files(), encoding="utf-8-sig")
        except (configparser.Error, UnicodeDecodeError) as error:
            raise NightlyError(f"cannot read pip's configuration: {' '.join(str(error).split())}") from None
        sections = [parser[name].items() for name in ("global", "install", "download") if name in parser]
        variables = [(_name(name[4:]), value) for name, value in os.environ.items() if name.startswith("PIP_")]
        return cls({name: value for pairs in (*sections, variables) for name, value in pairs if value})

    def words(self, name: str) -> list[str]:
        """The values of a setting that takes several."""
        return self.values.get(name, "").split()

    @property
    def indexes(self) -> list[str]:
        """The main index, then the extra ones."""
        if self.values.get("no-index", "").lower() in ("1", "true", "yes", "on"):
            return []
        return [self.values.get("index-url", PYPI_SIMPLE_ENDPOINT), *self.words("extra-index-url")]

    def request_options(self, url: str) -> dict[str, Any]:
        """The certificates and the proxy for this URL, as options of `requests`."""
        parts = urlsplit(url)
        options: dict[str, Any] = {"verify": self._path("cert"), "cert": self._path("client-cert")}
        if {parts.hostname, parts.netloc.rpartition("@")[2]} & set(self.words("trusted-host")):
            options["verify"] = False
        if proxy := self.values.get("proxy"):
            options["proxies"] = {"http": proxy, "https": proxy}
        return options if parts.scheme == "https" else {"proxies": options.get("proxies")}

    def _path(self, name: str) -> str | None:
        path = os.path.expanduser(self.values.get(name, ""))
        if path and not os.path.exists(path):
            raise NightlyError(f"pip's setting `{name}` names {path}, which does not exist")
        return path or None


def _name(key: str) -> str:
    return key.lower().replace("_", "-").removeprefix("--")


def _files() -> list[Path]:
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    files = [*(f"{folder}/pip/pip.conf" for folder in shared), "/etc/pip.conf"]
    if not (named and os.path.exists(named)):
        files += ["~/.pip/pip.conf", f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/pip/pip.conf"]
    return [Path(file).expanduser() for file in (*files, f"{sys.prefix}/pip.conf", named) if file]


class Chosen(NamedTuple):
    """The sdist that was taken, and where that is not what the user may expect."""

    locked: LockedSource
    warnings: list[str]


class _File(NamedTuple):
    version: Version
    package: DistributionPackage

    @property
    def is_sdist(self) -> bool:
        return self.package.package_type == "sdist"


class _Absent(NightlyError):
    """This place does not have the project."""


class _Indexes:
    """The source's own index, or else all the places that pip is set to search."""

    def __init__(self, source: Source) -> None:
        self._settings = PipSettings.read()
        self._indexes = [source.index] if source.index else self._settings.indexes
        self._find_links = [] if source.index else self._settings.words("find-links")
        self.warnings: list[str] = []

    def files(self, project: str) -> list[_File]:
        """Every file of the project that has a valid version, from all the places."""
        name = canonicalize_name(project)
        pages = [*(f"{_url(index).rstrip('/')}/{name}/" for index in self._indexes), *map(_url, self._find_links)]
        found, absent = [], []
        for url in pages:
            try:
                packages = self._page(url, project)
            except _Absent as error:
                absent.append(error)
                continue
            except NightlyError as error:
                if url == pages[0]:
                    raise
                self.warnings.append(f"pip's further place {url} is passed over: {error}")  # as pip does
                continue
            for package in packages:
                with contextlib.suppress(InvalidVersion):
                    if canonicalize_name(package.project or "") == name:
                        found.append(_File(Version(package.version or ""), package))
        if absent and not found:
            raise absent[0]
        return found

    def _page(self, url: str, project: str) -> list[DistributionPackage]:
        if path := _local(url):
            page = path / "index.html" if path.is_dir() else path
            if page.is_file():
                return ProjectPage.from_html(project, page.read_bytes(), page.as_uri()).packages
            if not path.is_dir():
                raise _Absent(f"{path} does not exist; check the name and the index")
            links = (Link(file.name, file.as_uri(), {}) for file in sorted(path.iterdir()))
            return [DistributionPackage.from_link(link, project) for link in links]
        reply = self._get(url, headers={"Accept": ACCEPT_JSON_PREFERRED})
        base = without_credentials(reply.url)
        try:
            if "json" in reply.headers.get("Content-Type", ""):
                return ProjectPage.from_json_data(json.loads(reply.body), base).packages
            return ProjectPage.from_html(project, reply.body, base).packages
        except ValueError:
            raise NightlyError(f"{base} is not a page of a simple package index") from None

    @contextlib.contextmanager
    def download(self, url: str) -> Iterator[Path]:
        """Yields a temporary copy of a file."""
        with tempfile.NamedTemporaryFile(prefix="nightly-") as file:
            if not (path := _local(url)):
                self._get(url, into=file, headers={"Accept-Encoding": "identity"})
            elif path.is_file():
                shutil.copyfile(path, file.name)
            else:
                raise NightlyError(f"{path} does not exist")
            file.flush()
            yield Path(file.name)

    def _get(self, url: str, **options: Any) -> web.Reply:
        for place in (*self._indexes, *self._find_links):
            if urlsplit(url)[:2] == urlsplit(without_credentials(place))[:2]:
                url = urlsplit(url)._replace(netloc=urlsplit(place).netloc).geturl()  # with that place's login
        settings = self._settings.request_options(url) | options
        reply = retrying(lambda: web.send("GET", url, **settings))
        if not reply.ok:
            kind = _Absent if reply.status in (403, 404) else NightlyError  # an index on S3 says 403
            raise kind(f"{without_credentials(url)} answered HTTP {reply.status}; check the name and the index")
        return reply


def _url(place: str) -> str:
    return without_credentials(place) if "://" in place else Path(place).expanduser().absolute().as_uri()


def _local(url: str) -> Path | None:
    return Path(url2pathname(urlsplit(url).path)) if url.startswith("file:") else None


def resolve(source: Source, wanted: str | None) -> Chosen:
    """Takes the newest sdist that fits a version or a range, by pip's rules for pre-releases and yanked files."""
    project = source.pypi or ""
    try:
        allowed = SpecifierSet(f"=={wanted}" if wanted and wanted[0].isalnum() else wanted or "")
    except InvalidSpecifier:
        raise NightlyError(f"{wanted!r} is neither a version nor a range such as >=1,<2") from None
    indexes = _Indexes(source)
    files = indexes.files(project)
    is_pinned = any(part.operator in ("==", "===") and not part.version.endswith(".*") for part in allowed)
    sdists = [file for file in files if file.is_sdist and (is_pinned or not file.package.is_yanked)]
    fitting = set(allowed.filter({file.version for file in sdists}, prereleases=source.pre or None))
    if not fitting:
        raise NightlyError(f"the index has no sdist of {project}{allowed}; see `version` and `pre`, or use git")
    chosen = max(
        (file for file in reversed(sdists) if file.version in fitting),
        key=lambda file: (not file.package.is_yanked, file.version, ".tar" in file.package.filename),
    )
    url = without_credentials(chosen.package.url)
    if not (sha256 := chosen.package.digests.get("sha256")):
        with indexes.download(url) as path:
            sha256 = digest_of(path).removeprefix("sha256:")
    locked = LockedSource(pypi=project, url=url, commit=sha256.lower(), version=str(chosen.version))
    return Chosen(locked, [*indexes.warnings, *_surprises(chosen, files, allowed, source.pre)])


def _surprises(chosen: _File, files: list[_File], allowed: SpecifierSet, pre: bool) -> Iterator[str]:
    version, package = chosen
    newest = max([version, *allowed.filter({file.version for file in files}, prereleases=pre or None)])
    if newest > version:
        why = "is yanked" if any(file.is_sdist for file in files if file.version == newest) else "has no sdist"
        yield f"{newest} {why}, so the older release {version} is taken"
    if package.is_yanked:
        reason = printable(package.yanked_reason or "no reason given")[:200]
        yield f"{version} is yanked ({reason}), and is taken only because `version` names it"
    if version.is_prerelease and not pre and not allowed.prereleases:
        yield f"no final release has an sdist that fits, so the pre-release {version} is taken"
    # The Python that counts is the image's, which is not known before the build.
    with contextlib.suppress(InvalidSpecifier):
        here = platform.python_version()
        if not SpecifierSet(package.requires_python or "").contains(here, prereleases=True):
            yield (
                f"{version} needs Python {package.requires_python}, so pip would pass it over on this machine's "
                f"{here}; it is taken all the same. If the image's Python does not fit either, limit `version`"
            )


def download(source: Source, locked: LockedSource, into: Path) -> None:
    """Unpacks the locked sdist into a folder. As with pip, a top folder that holds everything is left out."""
    what = f"the sdist of {locked.pypi} {locked.version}"
    with _Indexes(source).download(locked.url or "") as path:
        if digest_of(path) != f"sha256:{locked.commit}":
            raise NightlyError(f"{what} does not have the locked SHA-256")
        try:
            (_unpack_tar if tarfile.is_tarfile(path) else _unpack_zip)(path, into)
        except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise NightlyError(f"cannot unpack {what}: {error}") from None


def _has_top_folder(file_names: list[str]) -> bool:
    paths = [PurePosixPath(name).parts for name in file_names]
    return len({parts[:1] for parts in paths}) == 1 and all(len(parts) > 1 for parts in paths)


def _unpack_tar(path: Path, into: Path) -> None:
    with tarfile.open(path) as archive:
        if not _has_top_folder([member.name for member in archive if not member.isdir()]):
            for member in archive:
                member.name = f"top/{member.name}"
                member.linkname = f"top/{member.linkname}" if member.islnk() else member.linkname
        unpack(archive, into)


def _unpack_zip(path: Path, into: Path) -> None:
    into.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path) as archive:
        skipped = int(_has_top_folder([member.filename for member in archive.infolist() if not member.is_dir()]))
        for member in archive.infolist():
            is_folder = member.is_dir()
            if parts := PurePosixPath(member.filename).parts[skipped:]:
                member.filename = "/".join(parts) + "/" * is_folder
                written = archive.extract(member, into)  # which keeps a name with .. inside the folder
                os.chmod(written, 0o755 if is_folder or member.external_attr >> 16 & 0o111 else 0o644)
