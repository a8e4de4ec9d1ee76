"""Manifests, blobs and tags in one repository of an OCI registry."""

import contextlib
import functools
import hashlib
import io
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from nightly.registry import session
from nightly.support import retry, stop, web
from nightly.support.errors import LoginRefused, NightlyError, TransientError, Unreadable
from nightly.support.reference import DIGEST, Reference
from nightly.support.retry import retrying

OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
OCI_INDEX = "application/vnd.oci.image.index.v1+json"
OCI_CONFIG = "application/vnd.oci.image.config.v1+json"
DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
DOCKER_LIST = "application/vnd.docker.distribution.manifest.list.v2+json"
_ACCEPT = {"Accept": ", ".join((OCI_INDEX, OCI_MANIFEST, DOCKER_LIST, DOCKER_MANIFEST))}
_DENIED = (401, 403)
_MAX_PAGES = 10_000

Descriptor = dict[str, Any]
# Logins and GitHub's lists of versions are shared by all clients, and so asked for only once.
_session = functools.cache(session.Session)
_ghcr_package = functools.cache(session.GhcrPackage)


# GitLab and Quay take only the media types that they know, and Quay only a valid configuration.
OCI_LAYER = "application/vnd.oci.image.layer.v1.tar"
EMPTY_CONFIG = b'{"architecture":"unknown","os":"unknown","config":{},"rootfs":{"type":"layers","diff_ids":[]}}'


class DeletionRefused(NightlyError):
    """The registry does not allow deletion, or does not allow it to this login."""


class BlobUnknown(TransientError):
    """A manifest names a blob that the registry has lost, or hides while another client uploads it again."""


def forget_sessions() -> None:
    """Drops what is known of each host: its logins and its clock."""
    _session.cache_clear()
    _ghcr_package.cache_clear()


def _opened(content: bytes | Path) -> io.BufferedReader | io.BytesIO:
    return content.open("rb") if isinstance(content, Path) else io.BytesIO(content)


def digest_of(content: bytes | Path) -> str:
    """Returns the `sha256:...` digest of some bytes or of a file."""
    with _opened(content) as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def describe(content: bytes | Path, media_type: str) -> Descriptor:
    """Returns the descriptor by which a manifest refers to some bytes or to a file."""
    size = content.stat().st_size if isinstance(content, Path) else len(content)
    return {"mediaType": media_type, "digest": digest_of(content), "size": size}


def _pieces_of(content: bytes | Path) -> Iterator[bytes]:
    with _opened(content) as file:
        while piece := file.read(web.PIECE):
            yield piece


@dataclass(frozen=True)
class Manifest:
    """An image manifest or an index. It keeps the exact bytes, since they decide the digest."""

    media_type: str
    body: bytes

    @classmethod
    def of(cls, media_type: str, **fields: Any) -> "Manifest":
        """Makes a new manifest from its JSON fields."""
        return cls(media_type, json.dumps({"schemaVersion": 2, "mediaType": media_type, **fields}).encode())

    @property
    def digest(self) -> str:
        """The digest by which a registry knows this manifest."""
        return digest_of(self.body)

    @functools.cached_property
    def fields(self) -> dict[str, Any]:
        """The parsed JSON."""
        try:
            return dict(json.loads(self.body))
        except (ValueError, TypeError):
            raise Unreadable(f"the manifest {self.digest} is not JSON") from None

    @property
    def children(self) -> list[Descriptor]:
        """The descriptors of the manifests that an index lists. An image manifest has none."""
        return list(self.fields.get("manifests") or [])

    @property
    def images(self) -> list[Descriptor]:
        """The children that are images for a platform. The others are attestations."""
        return [child for child in self.children if child.get("platform", {}).get("os") != "unknown"]

    @property
    def layers(self) -> list[Descriptor]:
        """The descriptors of an image's layers, lowest first. An index has none."""
        return list(self.fields.get("layers") or [])


def placeholder(tag: str) -> Manifest:
    """Returns the empty manifest that a tag is moved to just before it is deleted.

    It depends on the tag alone, so a later prune recognises one that a killed prune left.
    """
    empty = describe(EMPTY_CONFIG, OCI_CONFIG)
    return Manifest.of(
        OCI_MANIFEST, config=empty, layers=[{**empty, "mediaType": OCI_LAYER}], annotations={"nightly.untag": tag}
    )


class Repository:
    """One repository of a registry, such as `ghcr.io/acme/ml/torch`. Transient faults are retried."""

    def __init__(self, name: str) -> None:
        reference = Reference.parse(name)
        self.name, self.host, self.path = name, reference.host, reference.repository
        self._session = _session(self.host)
        self._manifests: dict[str, Manifest] = {}  # by digest, under which they cannot change
        self._seen: dict[str, str] = {}  # the digest that each tag had when it was last read or written
        self._may_push = False
        self._readable: set[str] = set()  # "manifests" and "tags", once such a read has got a success or a 404

    def _read(self, method: str, path: str) -> web.Reply | None:
        """Returns None for what is not there.

        Some registries deny access to a repository that does not exist yet. Any other denial must not pass for
        absence: a dated tag would be overwritten, or an image pruned from under a tag.
        """
        kind = "manifests" if path.startswith("manifests/") else "tags"
        was_readable = kind in self._readable  # taken first: another thread may create the repository meanwhile
        reply = self._session.call(method, self.path, path, _ACCEPT if kind == "manifests" else None)
        if reply.status == 403 and method == "HEAD":  # only a body tells a throttle or an expired login
            return self._read("GET", path)
        if reply.ok:
            self._readable |= {"manifests", "tags"}
        elif reply.status == 404:
            self._readable.add(kind)
            return None
        elif reply.status in _DENIED and not was_readable and b"expired" not in reply.body.lower():
            if self._may_push:
                self.check_push_access()  # raises if it is the login that has stopped working
            return None
        return reply

    def _expect(self, reply: web.Reply, action: str) -> web.Reply:
        if reply.ok:
            return reply
        hint, said = "", reply.body.lower()
        if reply.status == 412 or b"immutable" in said:
            hint = ". The tag is immutable; moving tags, records and caches need tags that can change"
        elif reply.status in _DENIED and b"expired" in said:
            hint = f". Run `docker login {self.host}` again, or set up a credential helper, which renews the login"
        elif reply.status in (*_DENIED, 404):
            hint = (
                f". Run `docker login {self.host}` as one who may push, "
                "or create the repository first (on Harbor, the project)"
            )
        kind = LoginRefused if reply.status in _DENIED else NightlyError
        raise kind(f"cannot {action} {self.name}: {reply}{hint}")

    def now(self) -> datetime | None:
        """Returns the time on the registry's clock, to about a second, or None if it sends no `Date` header."""
        if not self._session.now():
            self._session.call("GET", self.path, "tags/list?n=1")
        return self._session.now()

    def digest(self, tag: str) -> str | None:
        """Returns the digest that a tag names now, or None. Given a digest, it says whether that still exists."""
        reply = self._read("HEAD", f"manifests/{tag}")
        if not reply:
            return None
        told = self._expect(reply, f"look up {tag} in").headers.get("Docker-Content-Digest", "")
        if DIGEST.fullmatch(told):
            self._seen[tag] = told
            return told
        manifest = self.manifest(tag)
        return manifest.digest if manifest else None

    def manifest(self, tag: str) -> Manifest | None:
        """Returns the manifest with this tag or digest, or None if there is none."""
        if tag in self._manifests:
            return self._manifests[tag]
        reply = self._read("GET", f"manifests/{tag}")
        if not reply:
            return None
        manifest = Manifest(self._expect(reply, f"read {tag} in").headers.get("Content-Type", ""), reply.body)
        self._seen[tag] = manifest.digest
        if manifest.digest == tag:
            self._manifests[tag] = manifest
        return manifest

    def existing(self, digest: str) -> Manifest:
        """Returns the manifest with this tag or digest, and raises an error if there is none."""
        if manifest := self.manifest(digest):
            return manifest
        raise NightlyError(f"{self.name}@{digest} is gone from the registry")

    def put_manifest(self, tag: str, manifest: Manifest) -> None:
        """Stores a manifest under a tag, or under its own digest."""

        def put() -> None:
            headers = {"Content-Type": manifest.media_type}
            reply = self._session.request("PUT", self.path, f"manifests/{tag}", manifest.body, headers)
            if b"BLOB_UNKNOWN" in reply.body:
                raise BlobUnknown(f"cannot write the tag {tag} to {self.name}: {reply}")
            # An immutable tag refuses a repeat, also that of a PUT whose answer was lost.
            if not reply.ok and self.digest(tag) != manifest.digest:
                self._expect(reply, f"write the tag {tag} to")

        retrying(put)
        self._seen[tag] = manifest.digest
        self._readable |= {"manifests", "tags"}

    def has_blob(self, digest: str) -> bool:
        """Says whether the repository holds this blob. A denial counts as no: the upload will then say why."""
        return self._session.call("HEAD", self.path, f"blobs/{digest}").ok

    def put_blob(self, content: bytes | Path, media_type: str) -> Descriptor:
        """Uploads some bytes or a file, and returns the descriptor by which a manifest refers to them."""
        descriptor = describe(content, media_type)
        self._upload(descriptor["digest"], web.Upload(descriptor["size"], lambda: _pieces_of(content)))
        return descriptor

    def copy_blob(self, source: "Repository", blob: Descriptor) -> None:
        """Fetches a blob from another repository unless it is here: by a mount if possible, and else as a stream."""
        digest = blob["digest"]
        if not self.mount_blob(source, digest):
            self._upload(digest, web.Upload(blob["size"], lambda: source.stream(digest)))

    def mount_blob(self, source: "Repository", digest: str) -> bool:
        """Has the registry share another repository's blob, which moves no bytes. Says whether the blob is here now."""
        if self.has_blob(digest):
            return True
        if source.host != self.host:
            return False
        mount = f"blobs/uploads/?mount={digest}&from={source.path}"
        return retrying(lambda: self._session.request("POST", self.path, mount, also_reads=source.path)).status == 201

    def _upload(self, digest: str, content: web.Upload) -> None:
        sent = False

        def attempt() -> None:
            nonlocal sent
            # When only the answer was lost, gigabytes need not travel again.
            if sent and self._session.request("HEAD", self.path, f"blobs/{digest}").ok:
                return
            location = self._start_upload()
            url = f"{location}{'&' if '?' in location else '?'}digest={digest}"
            sent = True
            reply = self._session.request("PUT", self.path, url, content, {"Content-Type": "application/octet-stream"})
            if b"BLOB_UPLOAD_" in reply.body:  # the registry has dropped the upload, as after a restart
                raise TransientError(f"cannot upload to {self.name}: {reply}")
            self._expect(reply, "upload to")

        retrying(attempt)

    def _start_upload(self) -> str:
        reply = self._expect(self._session.request("POST", self.path, "blobs/uploads/"), "push to")
        self._may_push = True
        return urljoin(reply.url, reply.headers.get("Location", ""))

    def check_push_access(self) -> None:
        """Raises an error unless this login may push. It starts an upload, as a token may grant less than asked."""
        retrying(self._start_upload)

    def is_public(self) -> bool:
        """Whether strangers can read it. A registry that also lets them write has no logins, and relies on its network.

        It stores an empty manifest without a tag, since a repository that is not there yet may be public once it is.
        """
        stranger = session.Session(self.host, anonymous=True)

        def is_allowed(method: str, path: str) -> bool:
            try:
                return stranger.call(method, self.path, path, _ACCEPT).ok
            except LoginRefused:
                return False

        if is_allowed("POST", "blobs/uploads/"):
            return False
        probe = placeholder("probe")
        if not self.digest(probe.digest):
            self.put_blob(EMPTY_CONFIG, OCI_CONFIG)
            self.put_manifest(probe.digest, probe)
        return is_allowed("GET", f"manifests/{probe.digest}")

    def denial_has_passed(self, error: str) -> bool:
        """Says whether a push that BuildKit gave up with this 403 error is worth another try.

        It waits out a throttle and reads the login again, and raises LoginRefused if pushing is still denied.
        """
        try:
            self._start_upload()
        except TransientError:
            self.check_push_access()
            return True
        # A registry that took the layers and refused only the manifest has a rule against it, such as a quota.
        only_the_manifest = "PUT" in error and "/manifests/" in error
        return not only_the_manifest or "expired" in error or bool(web.THROTTLED.search(error))

    def stream(self, digest: str) -> Iterator[bytes]:
        """Yields a blob piece by piece, and goes on where a broken connection left off.

        The digest is checked after the last piece, so trust nothing before the iteration has ended.
        """
        hashed, done = hashlib.sha256(), 0
        pieces: Iterator[bytes] | None = None

        def next_piece() -> bytes:
            nonlocal pieces
            try:
                pieces = pieces or self._pieces_from(digest, done)
                return next(pieces, b"")
            except TransientError:
                pieces = None
                raise

        while piece := retrying(next_piece):
            hashed.update(piece)
            done += len(piece)
            yield piece
        if f"sha256:{hashed.hexdigest()}" != digest:
            raise Unreadable(f"{self.name}@{digest} is damaged")

    def _pieces_from(self, digest: str, start: int) -> Iterator[bytes]:
        headers = {"Accept-Encoding": "identity"}
        if start:
            headers["Range"] = f"bytes={start}-"
        reply = self._session.request("GET", self.path, f"blobs/{digest}", headers=headers, stream=True)
        if not reply.ok:
            kind = LoginRefused if reply.status in _DENIED else Unreadable
            raise kind(f"cannot read {self.name}@{digest}: {reply}")
        repeated = 0 if reply.status == 206 else start  # a registry may ignore the range
        for piece in reply.pieces:
            if len(piece) > repeated:
                yield piece[repeated:]
            repeated = max(0, repeated - len(piece))

    def is_cut_short(self, digest: str, size: int) -> bool:
        """Whether the registry offers a blob's last byte and then lacks it, which a bad connection does not explain."""
        last_byte = {"Accept-Encoding": "identity", "Range": f"bytes={size - 1}-"}
        reply = self._session.request("GET", self.path, f"blobs/{digest}", headers=last_byte, stream=True)
        with contextlib.suppress(TransientError):
            if reply.status != 206 or b"".join(reply.pieces):
                return False
        return True

    def blob(self, digest: str) -> bytes:
        """Returns a small blob's content, checked against its digest."""
        return b"".join(self.stream(digest))

    def download(self, digest: str, path: Path) -> None:
        """Writes a blob to a file, and checks it against its digest."""
        with path.open("wb") as file:
            file.writelines(self.stream(digest))

    def referrers(self, digest: str) -> list[Descriptor] | None:
        """Lists the manifests whose `subject` is this digest, or returns None if the registry keeps no such list."""
        found: list[Descriptor] = []
        page = f"referrers/{digest}"
        for _ in range(_MAX_PAGES):
            reply = self._session.call("GET", self.path, page)
            if not (reply.ok and OCI_INDEX in reply.headers.get("Content-Type", "")):
                return None
            found += Manifest(OCI_INDEX, reply.body).children
            if not reply.next_page:
                break
            page = reply.next_page
        return found

    def tags(self) -> list[str]:
        """Lists all tags. A repository that does not exist has none."""
        return list(self.each_tag())

    def each_tag(self) -> Iterator[str]:
        """The same, holding only one page of them at a time."""
        page = "tags/list?n=1000"
        for number in range(_MAX_PAGES):
            reply = self._read("GET", page)
            if not reply:
                if number:
                    raise NightlyError(f"the tag list of {self.name} breaks off")
                return
            try:
                yield from json.loads(self._expect(reply, "list the tags of").body).get("tags") or []
            except ValueError:
                raise NightlyError(f"{self.host} does not answer as a registry does; check the address") from None
            if not reply.next_page:
                return
            page = reply.next_page
        raise NightlyError(f"the tag list of {self.name} does not end")

    def delete(self, digest: str) -> None:
        """Removes a manifest, and with it every tag that names it. Raises DeletionRefused if the registry will not."""
        self._manifests.pop(digest, None)
        if self.host == session.GHCR_HOST:
            self._raise_if_refused(_ghcr_package(self.path).delete(digest))
            return
        reply = self._session.call("DELETE", self.path, f"manifests/{digest}")
        # Docker Hub and Google's Artifact Registry keep a manifest for as long as it has a tag.
        if reply.status == 403 or b"DANGLING_TAG" in reply.body:
            unseen = set(self.tags()) - self._seen.copy().keys()
            stop.in_parallel(self.digest, unseen)
            if tags := self._tags_known_to_name(digest):
                self._delete_tags(tags)
                reply = self._session.call("DELETE", self.path, f"manifests/{digest}")
        self._raise_if_refused(_refusal(reply))
        # Some registries leave the tags behind. If the digest is back too, another client has pushed it again.
        tags = self._tags_known_to_name(digest)
        if tags and not self.digest(digest):
            self._delete_tags(tags)

    def discard(self, *digests: str) -> None:
        """Deletes manifests, in this order, if that goes at once. Tidying must never hold a night up."""
        if time.monotonic() > self._session.no_tidying_until:
            try:
                with retry.single_try():
                    for digest in digests:
                        self.delete(digest)
            except NightlyError as error:
                if isinstance(error, TransientError):
                    self._session.no_tidying_until = time.monotonic() + web.THROTTLE_LASTS

    def _tags_known_to_name(self, digest: str) -> list[str]:
        seen = [tag for tag, named in self._seen.copy().items() if named == digest != tag]
        return [tag for tag in seen if self.digest(tag) == digest]

    def _delete_tags(self, tags: list[str]) -> None:
        for tag in tags:
            if self.host == session.HUB_HOST:
                self._raise_if_refused(session.delete_hub_tag(self.path, tag))
            else:
                self._raise_if_refused(_refusal(self._session.call("DELETE", self.path, f"manifests/{tag}")))

    def _raise_if_refused(self, refusal: str | None) -> None:
        if refusal:
            raise DeletionRefused(f"{self.host} refuses deletion ({refusal})")

    def untag(self, tag: str) -> None:
        """Drops one tag and keeps its image, by moving the tag to a throw-away manifest and deleting that."""
        if self.host == session.HUB_HOST:  # which has a call for just this
            self._delete_tags([tag])
            return
        original = self.manifest(tag)
        self.put_blob(EMPTY_CONFIG, OCI_CONFIG)
        dummy = placeholder(tag)
        # First without a tag, so that a registry that cannot delete is found out before the tag has moved.
        self.put_manifest(dummy.digest, dummy)
        self.delete(dummy.digest)
        try:
            self.put_manifest(tag, dummy)
            self.delete(dummy.digest)
        except BaseException:
            if original:
                with stop.shielded():
                    self.put_manifest(tag, original)
            raise


def _refusal(reply: web.Reply) -> str | None:
    return None if reply.ok or reply.status == 404 else str(reply)
