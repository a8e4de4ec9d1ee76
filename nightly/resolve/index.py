"""Finds a project's files where pip would, chooses an sdist, and fetches what was locked."""

import contextlib
import io
import json
import os
import platform
import re
import shutil
import tarfile
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, TypeVar
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import NormalizedName, canonicalize_name, parse_wheel_filename
from packaging.version import Version
from pypi_simple import ACCEPT_JSON_PREFERRED, DistributionPackage, Link, ProjectPage, parse_filename

from nightly.config.lock import LockedSource, file_name
from nightly.config.model import Source
from nightly.resolve import pip_settings
from nightly.resolve.downloads import Downloads
from nightly.support import web
from nightly.support.errors import NightlyError
from nightly.support.files import unpack
from nightly.support.retry import retrying
from nightly.support.secrets import register_tokens, without_credentials
from nightly.support.text import fingerprint, printable

R = TypeVar("R")


class File(NamedTuple):
    """An sdist or a wheel on an index."""

    version: Version
    kind: str  # "sdist", "wheel", or one that pip does not take
    package: DistributionPackage

    @property
    def is_sdist(self) -> bool:
        """Whether it is source code."""
        return self.kind == "sdist"

    @property
    def url(self) -> str:
        """Where it is, without a login. S3 would take a bare `+` for a space."""
        parts = urlsplit(without_credentials(self.package.url))
        return parts._replace(path=parts.path.replace("+", "%2B"), fragment="").geturl()

    @property
    def name(self) -> str:
        """The file's name."""
        return file_name(self.url)

    @property
    def stated_hash(self) -> str | None:
        """Its SHA-256, if the index gives that."""
        return self.package.digests.get("sha256", "").lower() or None

    def admits_python(self, version: str) -> bool:
        """Whether the index says nothing against this version of Python."""
        try:
            return SpecifierSet(self.package.requires_python or "").contains(version, prereleases=True)
        except InvalidSpecifier:
            return True

    def locked(self, source: Source, sha256: str) -> LockedSource:
        """The file as a lock has it."""
        return LockedSource(pypi=source.pypi, file=self.name, commit=sha256, version=str(self.version))


def project_of(source: Source | LockedSource) -> NormalizedName:
    """A package's name as an index and a requirement spell it."""
    return canonicalize_name(source.pypi or "")


def _file_of(package: DistributionPackage, project: str) -> File | None:
    """Goes by the name in the link, as pip does, since a listing may cut its text. None if pip would pass it over."""
    name = file_name(package.url)
    try:
        its_project, version, kind = parse_filename(name, project)
        if kind == "wheel":
            parse_wheel_filename(name)
        return File(Version(version), kind, package) if canonicalize_name(its_project) == project else None
    except ValueError:
        return None


class _NoRanges(Exception):
    """The server does not give the parts of this file that are asked for."""


class _Remote(io.RawIOBase):
    """A file on a server, of which only the parts that are read are fetched."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._size, self._fetch, self._position = size, fetch, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        data = self._fetch(self._position, end - 1) if end > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Absent(NightlyError):
    """This place does not have the project."""


class Indexes:
    """The source's own index, or else all the places that pip is set to search."""

    def __init__(self, source: Source, locked_index: str | None = None) -> None:
        settings = self._settings = pip_settings.read()
        self._own = locked_index or source.index
        if self._own:
            self._indexes, self._find_links = [self._own], []
        else:
            self._indexes, self._find_links = pip_settings.indexes(settings), settings.get("find-links", "").split()
            register_tokens(" ".join([*self._indexes, *self._find_links]))
        self._unknown_edition = uuid.uuid4().hex
        self._logins = [source.index or "", *self._indexes, *self._find_links]

    def find(self, locked: LockedSource) -> list[File]:
        """The files of the locked name that may have the locked hash, the surest first."""
        named = [file for file in self.files(project_of(locked)) if file.name == locked.file]
        possible = [file for file in named if file.stated_hash in (None, locked.commit)]
        if not possible:
            raise NightlyError(f"the index no longer has {locked.file} with the locked SHA-256")
        return sorted(possible, key=lambda file: not file.stated_hash)

    def public_link(self, locked: LockedSource) -> str | None:
        """The locked file's link, unless a token may be in it: in its query, or in the path of one of pip's indexes."""
        link = self.find(locked)[0].url
        places = [] if self._own else [*self._indexes, *self._find_links]
        paths = {urlsplit(place).path.strip("/") for place in places if place.startswith("http")}
        return None if urlsplit(link).query or paths - {"", "simple"} else link

    def _shown(self, url: str) -> str:
        """What a message calls a URL. Only what the configuration says is sure to hold no token."""
        return f"{file_name(url)} on {without_credentials(self._own or '') or urlsplit(url).hostname}"

    def files(self, project: NormalizedName) -> list[File]:
        """Every file of the project that has a valid version, from all the places."""
        pages = [*(f"{_url(index).rstrip('/')}/{project}/" for index in self._indexes), *map(_url, self._find_links)]
        found: list[File] = []
        absent = []
        for url in pages:
            try:
                packages = self._page(url, project)
            except _Absent as error:
                absent.append(error)
                continue
            # Any other error ends the search: another place may have a stranger's package of the same name.
            found += filter(None, (_file_of(package, project) for package in packages))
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
            raise NightlyError(f"{self._shown(url)} is not a page of a simple package index") from None

    def download(self, file: File, downloads: Downloads) -> Path:
        """The whole file, named by its SHA-256. It is fetched again only if it may have changed."""

        def fetch(into: IO[bytes]) -> None:
            if path := _local(file.url):
                with _existing(path).open("rb") as local:
                    shutil.copyfileobj(local, into)
            else:
                self._get(file.url, into=into, headers={"Accept-Encoding": "identity"})

        return downloads.get(fingerprint([file.url.partition("?")[0], self._edition(file)]), fetch)

    def _edition(self, file: File) -> object:
        """What changes if the file is overwritten, as pytorch's index may do."""
        if file.stated_hash:
            return file.stated_hash
        if path := _local(file.url):
            return _existing(path).stat().st_mtime_ns
        headers = self._get(file.url, stream=True, headers=_range(0, 0)).headers
        return headers.get("ETag") or headers.get("Last-Modified") or self._unknown_edition

    def read(self, file: File, reader: Callable[[IO[bytes]], R], downloads: Downloads) -> R:
        """Lets a function read parts of a file. A wheel can have a gigabyte, and its list of files is at its end."""
        path = _local(file.url)
        if not path:
            with contextlib.suppress(_NoRanges):
                size = self._part(file, 0, 0)[1]
                remote = _Remote(size, lambda first, last: self._part(file, first, last)[0])
                return reader(io.BufferedReader(remote, 1 << 17))
        with _existing(path or self.download(file, downloads)).open("rb") as whole:
            return reader(whole)

    def _part(self, file: File, first: int, last: int) -> tuple[bytes, int]:
        """These bytes of a file, and the size of all of it."""

        def fetch() -> tuple[bytes, int]:
            reply = self._send(file.url, stream=True, headers=_range(first, last))
            told = re.fullmatch(rf"bytes {first}-{last}/(\d+)", reply.headers.get("Content-Range", ""))
            if reply.status != 206 or not told:
                raise _NoRanges
            return b"".join(reply.pieces), int(told[1])

        return retrying(fetch)

    def sha256(self, file: File, downloads: Downloads) -> str:
        """The file's hash, as the index states it, or else from a download."""
        return file.stated_hash or self.download(file, downloads).name

    def _send(self, url: str, **options: Any) -> web.Reply:
        for place in self._logins:
            if urlsplit(url)[:2] == urlsplit(without_credentials(place))[:2]:
                url = urlsplit(url)._replace(netloc=urlsplit(place).netloc).geturl()  # with that place's login
        return web.send("GET", url, **self._request_options(url), **options)

    def _get(self, url: str, **options: Any) -> web.Reply:
        reply = retrying(lambda: self._send(url, **options))
        if not reply.ok:
            is_absent_from_s3 = reply.status == 403 and b"<Code>AccessDenied</Code>" in reply.body
            kind = _Absent if reply.status == 404 or is_absent_from_s3 else NightlyError
            raise kind(f"{self._shown(url)} answered HTTP {reply.status}; check the name and the index")
        return reply

    def _request_options(self, url: str) -> dict[str, Any]:
        """The proxy and the certificates for this URL, as options of `requests`."""
        parts, proxy = urlsplit(url), self._settings.get("proxy")
        options: dict[str, Any] = {"proxies": {"http": proxy, "https": proxy} if proxy else None}
        if parts.scheme == "https":
            for option, setting in (("verify", "cert"), ("cert", "client-cert")):
                path = os.path.expanduser(self._settings.get(setting, ""))
                if path and not os.path.exists(path):
                    raise NightlyError(f"pip's setting `{setting}` names {path}, which does not exist")
                options[option] = path or None
            if {parts.hostname, parts.netloc.rpartition("@")[2]} & set(self._settings.get("trusted-host", "").split()):
                options["verify"] = False
        return options


def _range(first: int, last: int) -> dict[str, str]:
    return {"Accept-Encoding": "identity", "Range": f"bytes={first}-{last}"}


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise NightlyError(f"{path} does not exist")
    return path


def _url(place: str) -> str:
    return without_credentials(place) if "://" in place else Path(place).expanduser().absolute().as_uri()


def _local(url: str) -> Path | None:
    return Path(url2pathname(urlsplit(url).path)) if url.startswith("file:") else None


def allowed_versions(wanted: str | None) -> SpecifierSet:
    """Reads a version or a range."""
    try:
        return SpecifierSet(f"=={wanted}" if wanted and wanted[0].isalnum() else wanted or "")
    except InvalidSpecifier:
        raise NightlyError(f"{wanted!r} is neither a version nor a range such as >=1,<2") from None


def fitting(files: Sequence[File], allowed: SpecifierSet, *, pre: bool) -> list[File]:
    """Those files that pip's rules admit, the newest first. Of equal ones, pip takes the last."""
    is_pinned = any(part.operator in ("==", "===") and not part.version.endswith(".*") for part in allowed)
    files = [file for file in reversed(files) if is_pinned or not file.package.is_yanked]
    versions = set(allowed.filter({file.version for file in files}, prereleases=pre or None))
    admitted = [file for file in files if file.version in versions]
    return sorted(admitted, key=lambda f: (not f.package.is_yanked, f.version, ".tar" in f.url), reverse=True)


def resolve(source: Source, wanted: str | None, downloads: Downloads) -> tuple[LockedSource, list[str]]:
    """Takes the newest sdist that fits a version or a range. Warns where that may be a surprise."""
    allowed, indexes = allowed_versions(wanted), Indexes(source)
    files = indexes.files(project_of(source))
    sdists = fitting([file for file in files if file.is_sdist], allowed, pre=source.pre)
    if not sdists:
        advice = "see `version` and `pre`, or use git or `wheel`"
        raise NightlyError(f"the index has no sdist of {source.pypi}{allowed}; {advice}")
    locked = sdists[0].locked(source, indexes.sha256(sdists[0], downloads))
    return locked, list(_surprises(sdists[0], files, allowed, pre=source.pre))


def _surprises(chosen: File, files: list[File], allowed: SpecifierSet, *, pre: bool) -> Iterator[str]:
    version, _, package = chosen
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
    if not chosen.admits_python(here := platform.python_version()):
        yield (
            f"{version} needs Python {package.requires_python}, so pip would pass it over on this machine's "
            f"{here}; it is taken all the same. If the image's Python does not fit either, limit `version`"
        )


def download(source: Source, locked: LockedSource, into: Path, downloads: Downloads) -> None:
    """Puts the locked wheel in a folder, or unpacks the sdist there, less a top folder that holds everything."""
    what = f"the {'wheel' if locked.wheel else 'sdist'} of {locked.pypi} {locked.version}"
    path = downloads.with_hash(locked.commit) or _download_locked(source, locked, downloads)
    if not path:
        raise NightlyError(f"{what} does not have the locked SHA-256")
    if locked.wheel:
        into.mkdir(parents=True)
        os.link(path, into / locked.file)
        return
    try:
        (_unpack_tar if tarfile.is_tarfile(path) else _unpack_zip)(path, into)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise NightlyError(f"cannot unpack {what}: {error}") from None


def _download_locked(source: Source, locked: LockedSource, downloads: Downloads) -> Path | None:
    indexes = Indexes(source, locked.index)
    for file in indexes.find(locked):
        path = indexes.download(file, downloads)
        if path.name == locked.commit:
            return path
        path.unlink()  # or a download that went wrong would be taken again
    return None


def _has_top_folder(file_names: list[str]) -> bool:
    paths = [PurePosixPath(name).parts for name in file_names]
    return len({parts[:1] for parts in paths}) == 1 and all(len(parts) > 1 for parts in paths)


def _unpack_tar(path: Path, into: Path) -> None:
    with tarfile.open(path) as archive:
        if not _has_top_folder([member.name for member in archive if not member.isdir()]):  # `unpack` drops one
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
