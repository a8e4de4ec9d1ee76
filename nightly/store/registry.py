"""Manifests, blobs and tags in one repository of an OCI registry."""

import functools
import hashlib
import io
import json
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, Any
from urllib.parse import urljoin

from nightly.store.session import Session
from nightly.support import stop, web
from nightly.support.errors import LoginRefused, NightlyError, TransientError
from nightly.support.reference import DIGEST, Reference
from nightly.support.retry import retrying

OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
OCI_INDEX = "application/vnd.oci.image.index.v1+json"
DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
DOCKER_LIST = "application/vnd.docker.distribution.manifest.list.v2+json"
_ACCEPT = {"Accept": ", ".join((OCI_INDEX, OCI_MANIFEST, DOCKER_LIST, DOCKER_MANIFEST))}
_DENIED = (401, 403)
_CONFIG = "application/vnd.oci.image.config.v1+json"
_MAX_PAGES = 10_000

Descriptor = dict[str, Any]
_session = functools.cache(Session)


class DeletionRefused(NightlyError):
    """The registry does not allow deletion, or does not allow it to this login."""


def digest_of(content: bytes | Path) -> str:
    """Returns the `sha256:...` digest of some bytes or of a file."""
    with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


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
            raise NightlyError(f"the manifest {self.digest} is not JSON") from None

    @property
    def children(self) -> list[Descriptor]:
        """The descriptors of the manifests that an index lists. An image manifest has none."""
        return list(self.fields.get("manifests", []))


def placeholder(tag: str) -> Manifest:
    """Returns the empty manifest that a tag is moved to just before it is deleted.

    It depends on the tag alone, so a later prune recognises one that a killed prune left.
    """
    empty = {"mediaType": _CONFIG, "digest": digest_of(b"{}"), "size": 2}
    return Manifest.of(OCI_MANIFEST, config=empty, layers=[empty], annotations={"nightly.untag": tag})


class Repository:
    """One repository of a registry, such as `ghcr.io/acme/ml/torch`. Transient faults are retried."""

    def __init__(self, name: str) -> None:
        reference = Reference.parse(name)
        self.name, self.host, self.path = name, reference.host, reference.repository
        self._session = _session(self.host)
        self._manifests: dict[str, Manifest] = {}
        self._readable = False

    def _read(self, method: str, path: str) -> web.Reply | None:
        """None for what is not there.

        Registries also deny access to a repository that does not exist yet. In one that has been read, a denial
        must not pass for absence: a dated tag would be overwritten, or an image pruned from under a tag.
        """
        exists = self._readable
        reply = self._session.call(method, self.path, path, _ACCEPT if path.startswith("manifests/") else None)
        self._readable |= reply.ok
        return None if reply.status == 404 or (reply.status in _DENIED and not exists) else reply

    def _expect(self, reply: web.Reply, action: str) -> web.Reply:
        if reply.ok:
            return reply
        hint = ""
        if reply.status in (*_DENIED, 404):
            hint = f". Run `docker login {self.host}` as one who may push, or create the repository first"
        if reply.status == 412 or b"immutable" in reply.body.lower():
            hint = ". The tag is immutable; moving tags, records and caches need tags that can change"
        kind = LoginRefused if reply.status in _DENIED else NightlyError
        raise kind(f"cannot {action} {self.name}: {reply}{hint}")

    def now(self) -> datetime | None:
        """Returns the time on the registry's clock, to about a second, or None if it sends no `Date` header."""
        if not self._session.now():
            self._session.call("GET", self.path, "tags/list?n=1")
        return self._session.now()

    def digest(self, tag: str) -> str | None:
        """Returns the digest that a tag names now, or None. Given a digest, it says whether that still exists."""
        if not (reply := self._read("HEAD", f"manifests/{tag}")):
            return None
        told = self._expect(reply, f"look up {tag} in").headers.get("Docker-Content-Digest", "")
        if DIGEST.fullmatch(told):
            return told
        manifest = self.manifest(tag)
        return manifest.digest if manifest else None

    def manifest(self, tag: str) -> Manifest | None:
        """Returns the manifest with this tag or digest, or None if there is none."""
        if tag in self._manifests:
            return self._manifests[tag]
        if not (reply := self._read("GET", f"manifests/{tag}")):
            return None
        manifest = Manifest(self._expect(reply, f"read {tag} in").headers.get("Content-Type", ""), reply.body)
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
            if b"BLOB_UNKNOWN" in reply.body:  # distribution hides a blob while another client uploads it again
                raise TransientError(f"cannot write the tag {tag} to {self.name}: {reply}")
            # An immutable tag refuses a repeat, also that of a PUT whose answer was lost.
            if not reply.ok and self.digest(tag) != manifest.digest:
                self._expect(reply, f"write the tag {tag} to")

        retrying(put)

    def put_blob(self, content: bytes | Path, media_type: str) -> Descriptor:
        """Uploads some bytes or a file, and returns the descriptor by which a manifest refers to them."""
        digest = digest_of(content)

        def upload() -> None:
            location = self._start_upload()
            url = f"{location}{'&' if '?' in location else '?'}digest={digest}"
            reply = self._session.request("PUT", self.path, url, content, {"Content-Type": "application/octet-stream"})
            self._expect(reply, "upload to")

        retrying(upload)
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        return {"mediaType": media_type, "digest": digest, "size": size}

    def _start_upload(self) -> str:
        reply = self._expect(self._session.request("POST", self.path, "blobs/uploads/"), "push to")
        return urljoin(reply.url, reply.headers.get("Location", ""))

    def check_push_access(self) -> None:
        """Raises an error unless this login may push. It starts an upload, as a token may grant less than asked."""
        retrying(self._start_upload)

    def _get_blob(self, digest: str, into: IO[bytes] | None) -> web.Reply:
        reply = self._session.request("GET", self.path, f"blobs/{digest}", into=into)
        if not reply.ok:
            raise NightlyError(f"cannot read {self.name}@{digest}: {reply}")
        return reply

    def blob(self, digest: str) -> bytes:
        """Returns a small blob's content, checked against its digest."""

        def get() -> bytes:
            body = self._get_blob(digest, None).body
            if digest_of(body) != digest:
                raise TransientError(f"{self.name}@{digest} is damaged")
            return body

        return retrying(get)

    def download(self, digest: str, path: Path) -> None:
        """Writes a blob to a file, and checks it against its digest."""
        with path.open("wb") as file:
            retrying(lambda: self._get_blob(digest, file))
        if digest_of(path) != digest:
            raise NightlyError(f"{self.name}@{digest} is damaged")

    def tags(self) -> list[str]:
        """Lists all tags. A repository that does not exist has none."""
        found: list[str] = []
        page = "tags/list?n=1000"
        for _ in range(_MAX_PAGES):
            if not (reply := self._read("GET", page)):
                if found:
                    raise NightlyError(f"the tag list of {self.name} breaks off")
                return []
            try:
                found += json.loads(self._expect(reply, "list the tags of").body).get("tags") or []
            except ValueError:
                raise NightlyError(f"{self.host} does not answer as a registry does; check the address") from None
            if not reply.next_page:
                return found
            page = urljoin(reply.url, reply.next_page)
        raise NightlyError(f"the tag list of {self.name} does not end")

    def delete(self, digest: str) -> None:
        """Removes a manifest, and with it every tag that names it."""
        self._manifests.pop(digest, None)
        if self.host == "ghcr.io":
            from nightly.store.ghcr import Package

            refusal = Package.named(self.path).delete(digest)
        else:
            reply = self._session.call("DELETE", self.path, f"manifests/{digest}")
            refusal = None if reply.ok or reply.status == 404 else str(reply)
        if refusal:
            raise DeletionRefused(f"{self.host} refuses deletion ({refusal})")

    def untag(self, tag: str) -> None:
        """Drops one tag and keeps its image, by moving the tag to a throw-away manifest and deleting that."""
        original = self.manifest(tag)
        self.put_blob(b"{}", _CONFIG)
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
