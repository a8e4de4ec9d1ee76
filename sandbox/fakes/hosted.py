"""Proxies that apply the published rules of some hosted registries to the sandbox's own.

They are imitations, written from each service's documentation, source code and bug reports. Pages are tiny, so that
every listing has several.
"""

import json
import os
import re
import secrets
import time
from pathlib import Path
from typing import Literal
from urllib.parse import parse_qs, unquote, urlsplit

from sandbox.fakes.faults import FaultyRegistry, error_answer
from sandbox.fakes.httpd import Answer, Request

_OCI, _DOCKER = "application/vnd.oci.image", "application/vnd.docker"
_MANIFESTS = (
    *(f"{_OCI}.{kind}.v1+json" for kind in ("index", "manifest")),
    *(f"{_DOCKER}.distribution.manifest.{kind}+json" for kind in ("list.v2", "v2")),
)


class Hosted(FaultyRegistry):
    """What they all have in common: a login, tokens that expire, and tag lists in pages."""

    auth: Literal["basic", "token"] | None = "token"
    token_uses = 40
    page = 3

    def stand_in(self, folder: Path) -> dict[str, str]:
        """Return the variables under which nightly takes this proxy for the service itself."""
        return {}

    def _manifest(self, repository: str, name: str) -> Answer:
        return self._forward("GET", f"/v2/{repository}/manifests/{name}", {"Accept": ", ".join(_MANIFESTS)}, b"")

    def _tagged_manifests(self, repository: str) -> dict[str, Answer]:
        found = {tag: self._manifest(repository, tag) for tag in self._tags(repository)}
        return {tag: manifest for tag, manifest in found.items() if manifest.status == 200}

    def _delete(self, repository: str, digest: str) -> int:
        return self._forward("DELETE", f"/v2/{repository}/manifests/{digest}", {}, b"").status

    def _untag(self, repository: str, tag: str) -> Answer:
        """The registry behind deletes only by digest, so the tag first moves to a copy that has another one."""
        if (manifest := self._manifest(repository, tag)).status != 200:
            return Answer(404)
        headers = {"Content-Type": manifest.headers["Content-Type"]}
        copy = self._forward("PUT", f"/v2/{repository}/manifests/{tag}", headers, manifest.body + b" ")
        self._delete(repository, copy.headers["Docker-Content-Digest"])
        return Answer(204)


class Harbor(Hosted):
    """Projects must exist, a write that carries the session cookie is refused, and deletion is by digest only."""

    def __init__(self, upstream: str) -> None:
        super().__init__(upstream)
        self.projects: set[str] = set()

    def _route(self, request: Request) -> Answer:
        if "sid=" in request.headers.get("Cookie", "") and request.method not in ("GET", "HEAD"):
            return error_answer(403, "FORBIDDEN", "CSRF token invalid")
        answer = super()._route(request)
        answer.headers["Set-Cookie"] = f"sid={secrets.token_hex(8)}; Path=/; HttpOnly"
        return answer

    def _house_rule(self, request: Request, repository: str, kind: str, name: str) -> Answer | None:
        if repository and (project := repository.partition("/")[0]) not in self.projects:
            answer = error_answer(401, "UNAUTHORIZED", f"project {project} not found")
            answer.headers["WWW-Authenticate"] = self._challenge(request, repository)
            return answer
        if request.method == "DELETE" and kind == "manifests" and ":" not in name:
            return error_answer(405, "UNSUPPORTED", "the reference must be a digest")
        return None


class GitLab(Hosted):
    """A manifest may use only the media types that the registry knows, and have 200 references at most."""

    KNOWN = re.compile(
        rf"{_OCI}\.(config\.v1\+json|layer\.v1\.tar(\+gzip|\+zstd)?)"
        rf"|{_DOCKER}\.(container\.image\.v1\+json|image\.rootfs\.diff\.tar\.gzip)"
        r"|application/vnd\.(buildkit\.cacheconfig\.v0|in-toto\+json|oci\.empty\.v1\+json|dev\.(cosign|sigstore)\..*)"
    )

    def _house_rule(self, request: Request, repository: str, kind: str, name: str) -> Answer | None:
        if request.method == "PUT" and kind == "manifests":
            manifest = json.loads(request.body)
            blobs = [manifest.get("config", {}), *manifest.get("layers", [])]
            if len(blobs) > 200:
                return error_answer(400, "MANIFEST_REFERENCE_LIMIT", "too many manifest references")
            for media_type in filter(None, [manifest.get("artifactType"), *(blob.get("mediaType") for blob in blobs)]):
                if not self.KNOWN.fullmatch(media_type):
                    return error_answer(400, "MANIFEST_INVALID", f"unknown media type: {media_type}")
        return None


class ArtifactRegistry(Hosted):
    """A manifest cannot be deleted while it has a tag, and a tag is deleted by its name."""

    def _house_rule(self, request: Request, repository: str, kind: str, name: str) -> Answer | None:
        if request.method != "DELETE" or kind != "manifests":
            return None
        if ":" not in name:
            return self._untag(repository, name)
        if any(name == one.headers["Docker-Content-Digest"] for one in self._tagged_manifests(repository).values()):
            return error_answer(400, "GOOGLE_MANIFEST_DANGLING_TAG", "Manifest is still referenced by one or more tags")
        return None


class Quay(Hosted):
    """An image's configuration must be a valid one."""

    def _house_rule(self, request: Request, repository: str, kind: str, name: str) -> Answer | None:
        config = json.loads(request.body).get("config", {}) if (request.method, kind) == ("PUT", "manifests") else {}
        if config.get("mediaType") == f"{_OCI}.config.v1+json":
            blob = self._forward("GET", f"/v2/{repository}/blobs/{config['digest']}", {}, b"")
            if not {"architecture", "os", "rootfs"} <= json.loads(blob.body).keys():
                return error_answer(400, "MANIFEST_INVALID", "config data does not match schema")
        return None


class Zot(Hosted):
    """It takes OCI's media types, and none of Docker's."""

    def _house_rule(self, request: Request, repository: str, kind: str, name: str) -> Answer | None:
        if (request.method, kind) == ("PUT", "manifests") and request.headers["Content-Type"].startswith(_DOCKER):
            return error_answer(415, "MANIFEST_INVALID", "manifest invalid")
        return None


class Ecr(Hosted):
    """Repositories must exist, the login is basic and is refused with 403 once it has expired."""

    auth = "basic"

    def __init__(self, upstream: str) -> None:
        super().__init__(upstream)
        self.repositories: set[str] = set()
        self._expired: set[str] = set()

    def expire_login(self) -> None:
        """End the present login, as happens after twelve hours. `password` is then the new one."""
        self._expired.add(f"Basic {self.login}")
        self.password = secrets.token_hex(8)

    def _route(self, request: Request) -> Answer:
        if request.headers.get("Authorization") in self._expired:
            return error_answer(403, "DENIED", "Your authorization token has expired. Reauthenticate and try again.")
        answer = super()._route(request)
        if answer.status == 412:
            return error_answer(
                400, "TAG_INVALID", "The tag cannot be overwritten because the repository is immutable."
            )
        return answer

    def _house_rule(self, request: Request, repository: str, kind: str, name: str) -> Answer | None:
        if repository and repository not in self.repositories:
            return error_answer(404, "NAME_UNKNOWN", f"The repository with name '{repository}' does not exist")
        if request.method == "PUT" and kind == "manifests":
            listed = json.loads(request.body).get("manifests", [])
            if any(entry["mediaType"] not in _MANIFESTS for entry in listed):  # BuildKit's older form of cache
                return error_answer(405, "UNSUPPORTED", "Invalid parameter at 'ImageManifest'")
        return None


class Ghcr(Hosted):
    """Tags are listed oldest first, throttling is a 403, and only the Packages API deletes."""

    missing = 403
    _VERSIONS = re.compile(r"/orgs/([^/]+)/packages/container/([^/]+)/versions(?:/(\d+))?")

    def __init__(self, upstream: str) -> None:
        super().__init__(upstream)
        self._throttled_until = 0.0

    def throttle(self, seconds: float) -> None:
        """Refuse every request for this long, without a Retry-After."""
        self._throttled_until = time.monotonic() + seconds

    def stand_in(self, folder: Path) -> dict[str, str]:
        patched = _on_start(folder, f"from nightly.registry import session\nsession.GHCR_HOST = {self.address!r}")
        return patched | {"GITHUB_API_URL": f"http://{self.address}"}

    def _route(self, request: Request) -> Answer:
        if time.monotonic() < self._throttled_until:
            return error_answer(403, "DENIED", "permission_denied: You have exceeded a secondary rate limit.")
        if found := self._VERSIONS.fullmatch(urlsplit(request.path).path):
            return self._packages(request, f"{found[1]}/{unquote(found[2])}", found[3])
        return super()._route(request)

    def _house_rule(self, request: Request, repository: str, kind: str, name: str) -> Answer | None:
        return error_answer(405, "UNSUPPORTED", "The operation is unsupported.") if request.method == "DELETE" else None

    def _tags(self, repository: str) -> list[str]:
        written = [tag for name, tag, _ in self.tagged if name == repository]
        return sorted(super()._tags(repository), key=lambda tag: written.index(tag) if tag in written else -1)

    def _packages(self, request: Request, repository: str, version: str | None) -> Answer:
        if request.headers.get("Authorization") != f"Bearer {self.password}":
            return Answer.json({"message": "Bad credentials"}, 401)
        digests = list(dict.fromkeys(digest for name, _, digest in self.tagged if name == repository))
        if version:
            tagged = {found.headers["Docker-Content-Digest"] for found in self._tagged_manifests(repository).values()}
            if tagged == {digests[int(version)]}:
                return Answer.json({"message": "You cannot delete the last tagged version of a package."}, 400)
            return Answer(204 if self._delete(repository, digests[int(version)]) == 202 else 404)
        page = int(parse_qs(urlsplit(request.path).query).get("page", ["0"])[0])
        shown = list(enumerate(digests))[::-1][page * 10 :]
        there = [(number, digest) for number, digest in shown[:10] if self._manifest(repository, digest).status == 200]
        answer = Answer.json([{"id": number, "name": digest} for number, digest in there])
        if shown[10:]:
            answer.headers["Link"] = f'<http://{self.address}{urlsplit(request.path).path}?page={page + 1}>; rel="next"'
        return answer


class DockerHub(Hosted):
    """A manifest cannot be deleted while a tag or an index names it, and only the Hub's API deletes a tag."""

    missing = 401
    _TAG = re.compile(r"/hub/repositories/(.+)/tags/([^/]+)/")

    def __init__(self, upstream: str) -> None:
        super().__init__(upstream)
        self._api_token = secrets.token_hex(8)
        self._has_stumbled = False

    def stand_in(self, folder: Path) -> dict[str, str]:
        api = f"http://{self.address}/hub"
        change = f"session.HUB_HOST, session.HUB_API = {self.address!r}, {api!r}"
        return _on_start(folder, f"from nightly.registry import session\n{change}")

    def _route(self, request: Request) -> Answer:
        if request.path == "/hub/auth/token":
            known = json.loads(request.body) == {"identifier": self.user, "secret": self.password}
            return Answer.json({"access_token": self._api_token}) if known else Answer(401)
        if found := self._TAG.fullmatch(request.path):
            allowed = request.headers.get("Authorization") == f"Bearer {self._api_token}"
            return self._untag(found[1], found[2]) if allowed else Answer(401)
        return super()._route(request)

    def _house_rule(self, request: Request, repository: str, kind: str, name: str) -> Answer | None:
        if request.method != "DELETE" or kind != "manifests":
            return None
        if ":" not in name:
            return error_answer(405, "UNSUPPORTED", "The operation is unsupported.")
        for manifest in self._tagged_manifests(repository).values():
            if name == manifest.headers["Docker-Content-Digest"] or name.encode() in manifest.body:
                return error_answer(403, "DENIED", "the manifest is referenced by a tag or an index")
        if not self._has_stumbled:  # a 500 may still complete
            self._has_stumbled = True
            self._delete(repository, name)
            return Answer(500)
        return None


def _on_start(folder: Path, code: str) -> dict[str, str]:
    """nightly knows GHCR and Docker Hub by their host names, which this code replaces when Python starts."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "sitecustomize.py").write_text(code + "\n")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
